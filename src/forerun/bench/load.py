"""Servers under load, timed from the client's side. They take turns, so that a drifting machine treats them alike."""

import math
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from statistics import median
from typing import Any, NamedTuple

from forerun.bench.chat_client import Endpoint, TimedReply, timed_chat
from forerun.bench.prompts import Question

_REQUESTS_PER_CLIENT = 2  # in one turn: the second arrives while the others are decoding


@dataclass(frozen=True)
class LoadPoint:
    server: str
    clients: int
    requests: int
    tokens_per_second: float  # of all clients together, prefill included
    ratio: float  # to the first server's
    first_token_seconds: float  # medians over the requests
    token_seconds: float
    same_text: int  # as the first server's


class _Request(NamedTuple):
    body: dict[str, Any]
    salt: str


@dataclass
class _Run:
    """One server's replies at one number of clients."""

    endpoint: Endpoint
    replies: list[TimedReply] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def tokens_per_second(self) -> float:
        return sum(reply.tokens for reply in self.replies) / self.seconds


_WARM_UP = _Request({"messages": [{"role": "user", "content": "Name three colours."}], "max_tokens": 8}, "warm")


def run_load(
    endpoints: Sequence[Endpoint],
    levels: Sequence[int],
    questions: Sequence[Question],
    options: Mapping[str, Any],
    least_requests: int,
    progress: Callable[[str], None],
) -> list[LoadPoint]:
    """A level is a number of clients. Each client sends its next request as soon as its last is answered."""
    for endpoint in endpoints:
        _send(endpoint, _WARM_UP)
    points = []
    supply = _endless_requests(questions, options)
    for clients in levels:
        runs = [_Run(endpoint) for endpoint in endpoints]
        for turn in range(_turns(clients, least_requests)):
            requests = list(islice(supply, _REQUESTS_PER_CLIENT * clients))
            for run in reversed(runs) if turn % 2 else runs:
                start = time.perf_counter()
                run.replies += _send_all(run.endpoint, requests, clients)
                run.seconds += time.perf_counter() - start
        points += [_point(run, runs[0], clients) for run in runs]
        rates = ", ".join(f"{run.endpoint.name} {run.tokens_per_second:.1f}" for run in runs)
        progress(f"{clients} at once: {rates} tokens/s")
    return points


def prompts_needed(levels: Sequence[int], least_requests: int) -> int:
    return sum(_turns(clients, least_requests) * _REQUESTS_PER_CLIENT * clients for clients in levels)


def _turns(clients: int, least_requests: int) -> int:
    return math.ceil(least_requests / (_REQUESTS_PER_CLIENT * clients))


def _point(run: _Run, baseline: _Run, clients: int) -> LoadPoint:
    return LoadPoint(
        server=run.endpoint.name,
        clients=clients,
        requests=len(run.replies),
        tokens_per_second=run.tokens_per_second,
        ratio=run.tokens_per_second / baseline.tokens_per_second,
        first_token_seconds=median(reply.first_token_seconds for reply in run.replies),
        token_seconds=median(reply.decode_seconds / max(1, reply.tokens - 1) for reply in run.replies),
        same_text=sum(reply.text == other.text for reply, other in zip(run.replies, baseline.replies, strict=True)),
    )


def _endless_requests(questions: Sequence[Question], options: Mapping[str, Any]) -> Iterator[_Request]:
    """A prompt that comes again has a new salt, so that neither its pages nor its answer can be copied."""
    benchmark_id = secrets.token_hex(4)
    for repeat in count():
        for question in questions:
            yield _Request({"messages": question.conversation(), **options}, f"{benchmark_id}-{repeat}")


def _send_all(endpoint: Endpoint, requests: Sequence[_Request], clients: int) -> list[TimedReply]:
    pool = ThreadPoolExecutor(clients)
    try:
        return list(pool.map(partial(_send, endpoint), requests))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _send(endpoint: Endpoint, request: _Request) -> TimedReply:
    salt = {"cache_salt": f"{endpoint.name}-{request.salt}"} if endpoint.salted else {}
    return timed_chat(endpoint, request.body | salt)
