"""Times one streamed chat completion, from any server that speaks OpenAI's API."""

import json
import ssl
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import httpx

from forerun.errors import ForerunError

_QUOTED_CHARACTERS = 300  # of a server's refusal


@dataclass(frozen=True)
class Endpoint:
    name: str
    url: str
    key: str = ""
    fields: Mapping[str, Any] = field(default_factory=dict)  # added to each body
    salted: bool = False  # it honours cache_salt
    process_id: int | None = None  # if the benchmark started it


class TimedReply(NamedTuple):
    text: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float


def timed_chat(endpoint: Endpoint, body: Mapping[str, Any]) -> TimedReply:
    """On a new connection, and past any proxy. Raises ForerunError unless the whole reply comes."""
    url = endpoint.url.rstrip("/").removesuffix("/v1") + "/v1/chat/completions"
    content = json.dumps({**body, **endpoint.fields, "stream": True, "stream_options": {"include_usage": True}})
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}  # compression would hold tokens back
    if endpoint.key:
        headers["Authorization"] = f"Bearer {endpoint.key}"
    try:
        with httpx.Client(verify=_tls_context(), trust_env=False, timeout=None) as client:
            start = time.perf_counter()
            with client.stream("POST", url, content=content, headers=headers) as reply:
                if reply.status_code != 200:
                    refusal = reply.read()[:_QUOTED_CHARACTERS].decode(errors="replace")
                    raise ForerunError(f"{endpoint.name} answered {reply.status_code}: {refusal}")
                lines = [(time.perf_counter() - start, line) for line in _lines(reply) if line.startswith(b"data: {")]
        return _read_stream(lines)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise ForerunError(f"cannot reach {endpoint.name} at {endpoint.url}: {error}") from None
    except (ValueError, LookupError, TypeError):
        raise ForerunError(f"{endpoint.name} did not stream a whole chat completion with its usage") from None


@cache
def _tls_context() -> ssl.SSLContext:
    """Loading the certificates for each request would take longer than a token does."""
    return ssl.create_default_context()


def _lines(reply: httpx.Response) -> Iterator[bytes]:
    """httpx's `iter_lines` also ends a line at U+2028 and its like, which may stand within a token's JSON."""
    rest = b""
    for data in reply.iter_bytes():
        *lines, rest = (rest + data).split(b"\n")
        yield from lines
    yield rest


def _read_stream(lines: list[tuple[float, bytes]]) -> TimedReply:
    """Takes each line with the seconds at which it came. They are parsed afterwards, so that parsing is not timed."""
    chunks = [(seconds, json.loads(line.removeprefix(b"data:"))) for seconds, line in lines]
    pieces = []
    for seconds, chunk in chunks:
        for choice in chunk["choices"]:
            if text := choice["delta"].get("content") or choice["delta"].get("reasoning_content"):
                pieces.append((seconds, text))
    first_seconds, _ = pieces[0] if pieces else chunks[0]
    last_seconds, last_chunk = chunks[-1]
    whole_text = "".join(text for _, text in pieces)
    return TimedReply(whole_text, last_chunk["usage"]["completion_tokens"], first_seconds, last_seconds - first_seconds)
