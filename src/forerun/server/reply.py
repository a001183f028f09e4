"""Sends a call's reply, whole or as events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing, suppress

from fastapi import Response
from starlette.types import Message, Receive, Scope, Send

from forerun.api import limits
from forerun.api.call import Json
from forerun.api.errors import ApiError
from forerun.server.host import Part

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(body: Json, status: int = 200) -> Response:
    # Escaped to ASCII, so that any string can be sent.
    return Response(json.dumps(body), status, _ERROR_HEADERS.get(status), "application/json")


class Reply(Response):
    """However it ends, its requests end with it. An error before the first part is left to the routes' handlers."""

    def __init__(self, parts: AsyncGenerator[Part, None], count_refusal: Callable[[ApiError], None]) -> None:
        super().__init__()
        self._parts, self._count_refusal = parts, count_refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = asyncio.create_task(self._send(scope, receive, send)), asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if tasks[0].done():
                tasks[0].result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._parts):
            if (first := await anext(self._parts)).streamed:
                with suppress(ConnectionError, TimeoutError):
                    await self._stream(first, _impatient(send))
                return
        await Response(first.events[0], media_type="application/json")(scope, receive, send)

    async def _stream(self, first: Part, send: Send) -> None:
        async def write(events: Iterable[str], last: bool = False) -> None:
            if body := "".join(f"data: {event}\n\n" for event in events):
                await send({"type": "http.response.body", "body": body.encode(), "more_body": not last})

        await send({"type": "http.response.start", "status": 200, "headers": list(_EVENT_HEADERS)})
        await write(first.events)
        try:
            async for part in self._parts:
                await write(part.events)
        except ApiError as error:
            self._count_refusal(error)
            await write([json.dumps(error.body())])
        await write(["[DONE]"], last=True)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _impatient(send: Send) -> Send:
    """A client that has stopped reading must not keep the server from stopping."""

    async def timed(message: Message) -> None:
        async with asyncio.timeout(limits.SILENCE_SECONDS):
            await send(message)

    return timed
