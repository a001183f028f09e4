"""Sends a call's reply, whole or as a stream."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing, suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from forerun.api.dialect import StreamFormat
from forerun.api.errors import ApiError
from forerun.api.request import Json
from forerun.server.host import Part

_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]  # so that no proxy holds it back
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_PIECE_BYTES = 2**16  # a client must read about this much within the limit on silence


def json_response(body: Json, status: int = 200) -> Response:
    # Escaped to ASCII, so that any string can be sent.
    return Response(json.dumps(body), status, _ERROR_HEADERS.get(status), "application/json")


class Reply(Response):
    """However it ends, its requests end with it. An error before the first part is left to the routes' handlers."""

    def __init__(
        self,
        parts: AsyncGenerator[Part, None],
        stream_format: StreamFormat,
        report_error: Callable[[ApiError], Json],
        held: AbstractContextManager[object],
    ) -> None:
        """`report_error` gives the last chunk of a stream that fails. `held` is exited when the reply ends."""
        super().__init__()
        self._parts = parts
        self._format = stream_format
        self._report_error = report_error
        self._held = held

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send(send))
        disconnection = asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([sending, disconnection], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()  # raises what the task raised
        finally:
            sending.cancel()
            disconnection.cancel()
            with self._held:
                await asyncio.gather(sending, disconnection, return_exceptions=True)

    async def _send(self, send: Send) -> None:
        async with aclosing(self._parts):
            first = await anext(self._parts)
            with suppress(ConnectionError):
                if first.streamed:
                    await self._stream(first, send)
                else:
                    await _send_whole(_text_of(first).encode(), send)

    async def _stream(self, first: Part, send: Send) -> None:
        headers = [(b"content-type", self._format.media_type.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_pieces(_text_of(first).encode(), send)
        try:
            async for part in self._parts:
                await _send_pieces(_text_of(part).encode(), send)
        except ApiError as error:
            chunk = self._report_error(error)
            await _send_pieces(self._format.frame(chunk, json.dumps(chunk)).encode(), send)
        await send({"type": "http.response.body", "body": self._format.end.encode()})


def _text_of(part: Part) -> str:
    return "".join(frame.text for frame in part.frames)


async def _send_whole(body: bytes, send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await _send_pieces(body, send, last=True)


async def _send_pieces(body: bytes, send: Send, last: bool = False) -> None:
    """Each piece waits until the client has read the one before, so no reply piles up in a connection's buffer."""
    for start in range(0, len(body), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body) or not last})


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
