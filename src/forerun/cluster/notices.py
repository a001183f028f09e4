"""Carries what workers log to the user, since Ray's own logs lie on their nodes."""

import logging
from collections.abc import Iterable

Notice = tuple[int, str]

log = logging.getLogger("forerun")


class Outbox(logging.StreamHandler):  # type: ignore[type-arg]
    """In a worker. It writes to Ray's log too."""

    def __init__(self) -> None:
        super().__init__()
        self._notices: list[Notice] = []
        log.setLevel(logging.INFO)
        log.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        self._notices.append((record.levelno, record.getMessage()))

    def take(self) -> list[Notice]:
        notices = self._notices
        self._notices = []
        return notices


class Inbox:
    """Many workers say the same, and it is shown once."""

    def __init__(self) -> None:
        self._shown = set[Notice]()

    def show(self, notices: Iterable[Notice]) -> None:
        for notice in notices:
            if notice not in self._shown:
                self._shown.add(notice)
                level, message = notice
                log.log(level, "%s", message)
