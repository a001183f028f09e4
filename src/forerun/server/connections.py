"""Deadlines and a cap for connections. uvicorn has only the one for a connection that is idle between requests."""

import asyncio
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

from forerun.api import limits

# Longer than the 5 s for which OpenAI's client keeps an idle connection, so that it never reuses one that is closing.
KEEP_ALIVE_SECONDS = 75
_DROPPED_SHARE = 32  # one in this many goes at once, so that a flood does not cost a search for each connection


class GuardedProtocol(H11Protocol):
    """Over h11, since uvicorn's other parser takes headers of any size. A body's deadline is the routes' concern."""

    most_connections: ClassVar[int]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._request_deadline = _Deadline(self)
        self._reading_deadline = _Deadline(self)
        self._is_idle = False  # a reply has been sent, and no byte has come since
        self._last_active = self.loop.time()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._request_deadline.set(limits.HEADER_SECONDS)
        if len(self.connections) > self.most_connections:
            self._drop_the_stalest()

    def connection_lost(self, exc: Exception | None) -> None:
        self._request_deadline.clear()
        self._reading_deadline.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._is_idle:
            self._is_idle = False
            self._last_active = self.loop.time()
            self._request_deadline.set(limits.HEADER_SECONDS)
        super().data_received(data)

    def handle_events(self) -> None:
        super().handle_events()
        if self._has_request:
            self._is_idle = False
            self._request_deadline.clear()

    def on_response_complete(self) -> None:
        self._is_idle = True
        self._last_active = self.loop.time()
        # uvicorn's own close waits for the last bytes to be read, which may be never.
        self._request_deadline.set(KEEP_ALIVE_SECONDS + 1)
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._reading_deadline.set(limits.SILENCE_SECONDS)
        super().pause_writing()

    def resume_writing(self) -> None:
        self._reading_deadline.clear()
        super().resume_writing()

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _waits_for_client(self) -> bool:
        return not self._has_request or self.cycle.more_body or self.flow.write_paused

    def _drop_the_stalest(self) -> None:
        """So connections that say nothing cannot keep out one that has a request."""
        others = [each for each in self.connections if isinstance(each, GuardedProtocol) and each is not self]
        waiting = sorted((each for each in others if each._waits_for_client), key=lambda each: each._last_active)
        for connection in waiting[: 1 + self.most_connections // _DROPPED_SHARE] or [self]:
            self.connections.discard(connection)
            connection.transport.abort()


class _Deadline:
    """Closes the connection, unless it is cleared or set again in time."""

    def __init__(self, protocol: H11Protocol) -> None:
        self._protocol = protocol
        self._timer: asyncio.TimerHandle | None = None

    def set(self, seconds: float) -> None:
        self.clear()
        self._timer = self._protocol.loop.call_later(seconds, self._protocol.transport.abort)

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
