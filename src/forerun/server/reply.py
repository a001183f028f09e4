"""Sends a call's reply, whole or as events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import AbstractContextManager, aclosing, suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from forerun.api.call import Json
from forerun.api.errors import ApiError
from forerun.server.host import Part

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_PIECE_BYTES = 2**16  # a client must read about this much within the limit on silence


CountRefusal = Callable[[ApiError], None]


def json_response(body: Json, status: int = 200) -> Response:
    # Escaped to ASCII, so that any string can be sent.
    return Response(json.dumps(body), status, _ERROR_HEADERS.get(status), "application/json")


class Reply(Response):
    """However it ends, its requests end with it. An error before the first part is left to the routes' handlers."""

    def __init__(
        self, parts: AsyncGenerator[Part, None], held: AbstractContextManager[object], count_refusal: CountRefusal
    ) -> None:
        """`held` is exited when the reply ends."""
        super().__init__()
        self._parts, self._held, self._count_refusal = parts, held, count_refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = asyncio.create_task(self._send(send)), asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if tasks[0].done():
                tasks[0].result()
        finally:
            for task in tasks:
                task.cancel()
            with self._held:
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _send(self, send: Send) -> None:
        async with aclosing(self._parts):
            first = await anext(self._parts)
            with suppress(ConnectionError):
                await (self._stream(first, send) if first.streamed else _send_whole(first.events[0].encode(), send))

    async def _stream(self, first: Part, send: Send) -> None:
        async def write(events: Iterable[str], last: bool = False) -> None:
            if body := "".join(f"data: {event}\n\n" for event in events):
                await _send_pieces(body.encode(), send, last)

        await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
        await write(first.events)
        try:
            async for part in self._parts:
                await write(part.events)
        except ApiError as error:
            self._count_refusal(error)
            await write([json.dumps(error.body())])
        await write(["[DONE]"], last=True)


async def _send_whole(body: bytes, send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _send_pieces(body, send, last=True)


async def _send_pieces(body: bytes, send: Send, last: bool) -> None:
    """Each piece waits until the client has read the one before, so no reply piles up in a connection's buffer."""
    for start in range(0, len(body), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body) or not last})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
