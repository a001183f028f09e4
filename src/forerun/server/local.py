"""Answers calls with a model in this process."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from dataclasses import replace

from forerun.api.call import Call, Json, Service
from forerun.api.chat import ChatCall
from forerun.api.completions import CompletionCall
from forerun.api.errors import ApiError, as_api_error, check_model_name
from forerun.server.host import About, Part, Ticket
from forerun.server.metrics import Metrics
from forerun.server.worker import Job, Study, Worker

_QUICK_TOKENS = 64


class LocalHost:
    def __init__(self, service: Service, names: Sequence[str], most_requests: int, study: Study | None = None) -> None:
        decoder = service.decoder
        self.about = About(names, decoder.context, decoder.models.describe_memory(decoder.context))
        self._service, self._metrics = service, Metrics(decoder.loop)
        self._worker = Worker(decoder.loop, self._metrics, most_requests, study)

    async def start(self) -> None:
        self._worker.start()

    async def stop(self) -> None:
        await asyncio.to_thread(self._worker.stop)

    async def is_alive(self) -> bool:
        return self._worker.is_alive

    async def metrics(self) -> bytes:
        return self._metrics.text()

    async def answer(self, ticket: Ticket) -> AsyncGenerator[Part, None]:
        self._worker.check_room()
        call = await asyncio.to_thread(self._prepare, ticket)
        job = Job(call.requests, call.stream)
        try:
            self._worker.submit(job)
            if not call.stream:
                async for _ in _news(job):
                    pass
                yield Part(False, await asyncio.to_thread(lambda: [json.dumps(call.whole())]))
                return
            yield _streamed(call.opening())
            async for _ in _news(job):
                # Much at once, such as a prompt's scores, must not hold up the other streams.
                work = sum(
                    len(r.unread) + len(r.prompt_logprobs) * (len(r.unread) == r.generated) for r in call.requests
                )
                events = call.read_new()
                yield await asyncio.to_thread(_streamed, events) if work > _QUICK_TOKENS else _streamed(events)
            yield await asyncio.to_thread(_streamed, call.closing())
        finally:
            job.cancel()

    def _prepare(self, ticket: Ticket) -> Call:
        body, service = parse_body(ticket.body), self._service
        if isinstance(body, dict) and (name := body.get("model")) and isinstance(name, str):
            service = replace(service, model_name=check_model_name(name, self.about.names))
        return (ChatCall if ticket.is_chat else CompletionCall)(service, body, ticket.caller)


def parse_body(data: bytes) -> object:
    try:
        return json.loads(data)
    except RecursionError:
        raise ApiError("the body is nested too deeply") from None
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None


async def _news(job: Job) -> AsyncIterator[None]:
    """Yields whenever there may be tokens to read, and once more when all have come."""
    done = False
    while not done:
        await job.news.wait()
        job.news.clear()
        done = all(request.output for request in job.requests)
        yield
        for request in job.requests:
            if request.error:
                raise as_api_error(request.error)


def _streamed(events: Iterable[Json]) -> Part:
    return Part(True, list(map(json.dumps, events)))
