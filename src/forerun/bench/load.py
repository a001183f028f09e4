"""Servers under load, timed from the client's side. They take turns, so that a drifting machine treats them alike."""

import json
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from itertools import count
from statistics import median
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from forerun.bench.prompts import Question
from forerun.errors import ForerunError

_REQUESTS_PER_CLIENT = 2  # in one turn: the second arrives while the others are decoding


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str
    key: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)  # added to each body
    salted: bool = False  # it honours cache_salt
    process_id: int | None = None  # if the benchmark started it


@dataclass(frozen=True)
class LoadPoint:
    server: str
    clients: int
    requests: int
    tokens_per_second: float  # of all clients together, reading of prompts included
    ratio: float  # to the first server's
    first_token_seconds: float  # medians over the requests
    token_seconds: float
    same_text: int  # as the first server's


class _Timed(NamedTuple):
    text: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float


def run_load(
    endpoints: Sequence[Endpoint],
    levels: Sequence[int],
    questions: Sequence[Question],
    options: Mapping[str, Any],
    requests: int,
    progress: Callable[[str], None],
) -> list[LoadPoint]:
    """Each client sends its next request as soon as its last is answered. A level has at least `requests`."""
    for endpoint in endpoints:
        _ask(endpoint, {"messages": [{"role": "user", "content": "Name three colours."}], "max_tokens": 8}, "warm")
    points, work = [], _endless(questions, options)
    for clients in levels:
        timed: list[list[_Timed]] = [[] for _ in endpoints]
        seconds = [0.0] * len(endpoints)
        for turn in range(_turns(clients, requests)):
            bodies = [next(work) for _ in range(_REQUESTS_PER_CLIENT * clients)]
            for place in list(range(len(endpoints)))[:: -1 if turn % 2 else 1]:
                start = time.perf_counter()
                timed[place] += _ask_all(endpoints[place], bodies, clients)
                seconds[place] += time.perf_counter() - start
        rates = [
            sum(measurement.tokens for measurement in measurements) / spent
            for measurements, spent in zip(timed, seconds, strict=True)
        ]
        for endpoint, measurements, rate in zip(endpoints, timed, rates, strict=True):
            wait = median(measurement.first_token_seconds for measurement in measurements)
            pace = median(measurement.decode_seconds / max(1, measurement.tokens - 1) for measurement in measurements)
            same = sum(
                measurement.text == first.text for measurement, first in zip(measurements, timed[0], strict=True)
            )
            points.append(LoadPoint(endpoint.name, clients, len(measurements), rate, rate / rates[0], wait, pace, same))
        figures = ", ".join(f"{point.server} {point.tokens_per_second:.1f}" for point in points[-len(endpoints) :])
        progress(f"{clients} at once: {figures} tokens/s")
    return points


def prompts_needed(levels: Sequence[int], requests: int) -> int:
    return sum(_turns(clients, requests) * _REQUESTS_PER_CLIENT * clients for clients in levels)


def _turns(clients: int, requests: int) -> int:
    return -(-requests // (_REQUESTS_PER_CLIENT * clients))


def _endless(questions: Sequence[Question], options: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """A prompt that comes again has a new salt, so that neither its pages nor its answer can be copied."""
    run = secrets.token_hex(4)
    for measurement in count():
        for question in questions:
            yield {"messages": question.conversation(), **options}, f"{run}-{measurement}"


def _ask_all(endpoint: Endpoint, bodies: Sequence[tuple[dict[str, Any], str]], clients: int) -> list[_Timed]:
    pool = ThreadPoolExecutor(clients)
    try:
        return list(pool.map(lambda item: _ask(endpoint, *item), bodies))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _ask(endpoint: Endpoint, body: Mapping[str, Any], salt: str) -> _Timed:
    body = {**body, **endpoint.fields, "stream": True, "stream_options": {"include_usage": True}}
    body |= {"cache_salt": f"{endpoint.name}-{salt}"} if endpoint.salted else {}
    headers = {
        "Content-Type": "application/json",
        **({"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}),
    }
    url, start = urlsplit(endpoint.url), time.perf_counter()
    try:
        with closing((HTTPSConnection if url.scheme == "https" else HTTPConnection)(url.netloc)) as connection:
            path = url.path.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
            connection.request("POST", path, json.dumps(body), headers)
            if (reply := connection.getresponse()).status != 200:
                raise ForerunError(
                    f"{endpoint.name} answered {reply.status}: {reply.read(300).decode(errors='replace')}"
                )
            lines = [(time.perf_counter(), line) for line in reply if line.startswith(b"data: {")]
        events = [(at, json.loads(line[5:])) for at, line in lines]
        deltas = ((at, choice["delta"]) for at, event in events for choice in event["choices"])
        pieces = [
            (at, text) for at, delta in deltas if (text := delta.get("content") or delta.get("reasoning_content"))
        ]
        (end, last), first = events[-1], (pieces or events)[0][0]
        return _Timed(
            "".join(text for _, text in pieces), last["usage"]["completion_tokens"], first - start, end - first
        )
    except (OSError, HTTPException) as error:
        raise ForerunError(f"cannot reach {endpoint.name} at {endpoint.url}: {error}") from None
    except (ValueError, LookupError, TypeError):
        raise ForerunError(f"{endpoint.name} did not stream a whole chat completion with its usage") from None
