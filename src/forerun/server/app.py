"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from forerun.api import limits
from forerun.api.call import Caller, Json
from forerun.api.errors import ApiError, as_api_error, check_model_name
from forerun.errors import ForerunError
from forerun.server.access import Access
from forerun.server.host import Host, Ticket
from forerun.server.quota import Claim, Quota
from forerun.server.reply import Reply, json_response

_PAGE = Path(__file__).with_name("page")
_PAGE_FILES = {"/": "index.html", "/page.js": "page.js", "/page.css": "page.css"}
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def make_app(host: Host, access: Access) -> FastAPI:
    registry, created, names = CollectorRegistry(), int(time.time()), host.about.names
    refusals = Counter("forerun_refusals", "Calls that were answered with an error.", ["status"], registry=registry)
    bodies = Quota(limits.ALL_BODIES_BYTES, access.has_several_keys)

    def count_refusal(error: ApiError) -> None:
        refusals.labels(error.status).inc()

    def error_response(error: ApiError) -> Response:
        count_refusal(error)
        return json_response(error.body(), error.status)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await host.start()
        yield
        await host.stop()

    # The generated documentation would load its scripts from elsewhere.
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    if access.origins:
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])

    @app.exception_handler(ForerunError)
    @app.exception_handler(Exception)
    async def refuse(_: Request, error: Exception) -> Response:
        return error_response(as_api_error(error))

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {request.url.path[:200]}: {error.detail.lower()}"
        return error_response(ApiError(message, status=error.status_code))

    def describe(name: str) -> Json:
        about = {"object": "model", "created": created, "owned_by": "forerun", "max_model_len": host.about.context}
        return {"id": check_model_name(name, names), **about}

    async def answer(request: Request, is_chat: bool) -> Response:
        caller = Caller(access.identify(request.headers))
        with ExitStack() as held:
            body = await _read_body(request, held.enter_context(Claim(bodies, caller.tenant)))
            return Reply(host.answer(Ticket(is_chat, body, caller)), held.pop_all(), count_refusal)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, is_chat=True)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, is_chat=False)

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        access.identify(request.headers)
        return json_response({"object": "list", "data": list(map(describe, names))})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        access.identify(request.headers)
        return json_response(describe(name))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        return json_response({"status": "ok"}) if await host.is_alive() else json_response({"status": "failed"}, 503)

    @app.get("/metrics")
    async def measurements(request: Request) -> Response:
        access.identify(request.headers)
        return Response(await host.metrics() + generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    for route, name in _PAGE_FILES.items():
        app.add_api_route(route, _page_file(_PAGE / name), methods=["GET", "HEAD"])
    return app


def _page_file(path: Path) -> Callable[[], Response]:
    content = path.read_bytes()
    return lambda: Response(content, headers=_PAGE_HEADERS, media_type=_MEDIA_TYPES[path.suffix])


async def _read_body(request: Request, room: Claim) -> bytes:
    _check_size(int(request.headers.get("content-length") or 0))
    data = bytearray()
    began = time.monotonic()
    parts = request.stream()
    try:
        while True:
            lead = len(data) / limits.BODY_BYTES_PER_SECOND - (time.monotonic() - began)
            async with asyncio.timeout(limits.SILENCE_SECONDS + min(0, lead)):
                part = await anext(parts)
            if not part:
                return bytes(data)
            data += part
            _check_size(len(data))
            room.request(max(0, len(data) - limits.SMALL_BODY_BYTES))
    except TimeoutError:
        speed = limits.BODY_BYTES_PER_SECOND >> 10
        message = f"the body stopped for {limits.SILENCE_SECONDS} s, or came at less than {speed} KiB a second"
        raise ApiError(message, status=408) from None
    except ClientDisconnect:
        raise ApiError("the client left before its body had arrived") from None


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise ApiError(f"the body is larger than {limits.BODY_BYTES >> 20} MiB: send less", status=413)
