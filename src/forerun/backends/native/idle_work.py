"""Work that must not slow an answer. It runs when the process falls idle."""

import concurrent.futures.thread  # noqa: F401 - its hook for the exit must be registered before ours
import logging
import threading
import time
import weakref
from collections.abc import Callable

# The process is idle once it has used less than this share of a core for this many seconds.
_IDLE_SHARE = 0.2
_IDLE_SECONDS = 0.5
# A process that is never idle, such as a long batch, does the work after this many seconds all the same.
_LONGEST_WAIT = 60

log = logging.getLogger("forerun")


class IdleWork(threading.Thread):
    def __init__(self, work: Callable[[], None], owner: object, notice: str | None = None) -> None:
        """`owner` is what uses the memory that the work holds.

        Work with a `notice` is done even if its owner goes or the process exits, and whoever waits is shown the notice.
        Other work is then dropped.
        """
        super().__init__(name="forerun-idle-work", daemon=True)
        self._work: Callable[[], None] | None = work
        self._notice = notice
        self._is_called_in = threading.Event()
        self.owner = weakref.ref(owner)

    def run(self) -> None:
        work, self._work = self._work, None
        self._wait_until_idle()
        if work and (self._notice or (self.owner() and not self._is_called_in.is_set())):
            work()

    def finish(self) -> None:
        self._is_called_in.set()
        if self._notice:
            log.info("%s", self._notice)
            self.join()

    def _wait_until_idle(self) -> None:
        for _ in range(round(_LONGEST_WAIT / _IDLE_SECONDS)):
            before = time.process_time()
            if self._is_called_in.wait(_IDLE_SECONDS) or self.owner() is None:
                return
            if time.process_time() - before < _IDLE_SHARE * _IDLE_SECONDS:
                return


def finish_idle_work(only_ownerless: bool = False) -> None:
    for thread in threading.enumerate():
        if isinstance(thread, IdleWork) and thread.is_alive() and not (only_ownerless and thread.owner()):
            thread.finish()


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Notes on progress would land in the middle of whatever the user is doing by then."""
    return record.levelno > logging.INFO or not isinstance(threading.current_thread(), IdleWork)


log.addFilter(_is_worth_showing)
# By the time of `atexit`'s hooks, thread pools take no more work. These hooks run earlier, the latest first.
threading._register_atexit(finish_idle_work)  # type: ignore[attr-defined]
