"""What chat and text completions share: options in, and usage and figures out."""

import hashlib
import json
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from forerun.api import limits
from forerun.api.bodies import Body
from forerun.api.errors import ApiError
from forerun.drafting.tracking import Tracker
from forerun.engine.decoder import Decoder
from forerun.engine.extras import Extras
from forerun.engine.request import Request
from forerun.engine.results import Chunk
from forerun.errors import EngineError, ForerunError, TooLongError
from forerun.models.reasoning import Thinking
from forerun.sampling.constraint import Grammar
from forerun.sampling.defaults import with_options
from forerun.sampling.grammar_pool import MOST_HELD
from forerun.sampling.options import Sampling

Json = dict[str, Any]

_SAME_NAMES = {
    *("max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "stop_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "regex", "top_h", "typical_p"),
}
_NO_GRAMMAR: Json = {"json_mode": False, "json_schema": None, "regex": None}
_MOST_SIBLINGS = 8  # that draft for one sample, so that its cost does not grow with n
_LEAST_LOGPROB = -9999.0  # JSON has no infinity
# What a call holds in memory, roughly.
_REQUEST_BYTES = 8192
_PROMPT_TOKEN_BYTES = 16  # for each choice
_PREDICTED_TOKEN_BYTES = 700  # in the tracker's tables
_BIAS_BYTES = 16
_ENTRY_BYTES = 500  # a generated token or a log-probability, as an object and in the reply


@dataclass(frozen=True)
class Service:
    decoder: Decoder
    model_name: str
    defaults: Sampling
    defers_grammars: bool = False  # a call's grammars are compiled by its `acquire_grammars`, and not as it is made


@dataclass(frozen=True)
class Caller:
    """It holds all that is left to chance, so that another process can give the same reply."""

    key: str = ""
    row: int = 0  # in a batch
    seed: int = field(default_factory=lambda: secrets.randbits(62))  # unless the body has one
    reply_id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def tenant(self) -> str:
        """Names the key without giving it away. Calls of one tenant share its turns and its part of the queue."""
        return _digest(self.key) if self.key else ""


class Call(ABC):
    """One body's requests, and its reply."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: Body, caller: Caller) -> None:
        self.requests: list[Request] = []
        self.stream = body.stream
        self._service, self._body, self._caller = service, body, caller
        self._model, self._context = service.decoder.models.model, service.decoder.context
        self._tokenizer = self._model.tokenizer
        self._reasoning_tokens = 0
        self._grammars: list[tuple[Grammar, str]] = []  # each with the field that it came from
        self._most_logprobs = 0  # that the requests so far may give
        self._entries_per_token = 1
        self._fixed_bytes = 0
        scope = json.dumps([caller.key, body.cache_salt])
        self._extras = Extras(
            owner=_digest(scope) if caller.key or body.cache_salt else "",
            tenant=caller.tenant,
            speculate=self._speculates(),
            prediction=self._prediction(),
            ignore_end=body.ignore_eos,
        )

    @property
    def has_grammars(self) -> bool:
        return bool(self._grammars)

    def acquire_grammars(self, abandoned: threading.Event) -> None:
        """May wait for seconds. To give up from another thread, set `abandoned` and then call `release_grammars`."""
        for grammar, param in self._grammars:
            with _blaming(param):
                has_room = grammar.acquire(self._caller.tenant, abandoned)
            if abandoned.is_set():
                grammar.release()
            if not has_room:
                message = f"{MOST_HELD} grammars that are slow to compile are in use already: try again shortly"
                raise ApiError(message, param, 429, "rate_limit_exceeded")

    def release_grammars(self) -> None:
        for grammar, _ in self._grammars:
            grammar.release()

    def entries(self) -> int:
        """The size of the reply so far, in tokens and log-probabilities."""
        return sum(r.generated * self._entries_per_token + self._prompt_entries(r) for r in self.requests)

    def unread_entries(self) -> int:
        """Those of them that `read_new` has yet to give."""
        entries = 0
        for request in self.requests:
            unread = len(request.unread)
            entries += unread * self._entries_per_token
            if unread and unread + 1 >= request.generated:  # one token may be on its way to `unread`
                entries += self._prompt_entries(request)
        return entries

    def held_bytes(self) -> int:
        """An estimate of its memory outside the engine's caches."""
        predicted = len(tracker.prediction) if (tracker := self._extras.prediction) else 0
        return self._fixed_bytes + predicted * _PREDICTED_TOKEN_BYTES + self.entries() * _ENTRY_BYTES

    def opening(self) -> Iterator[Json]:
        return iter(())

    def read_new(self) -> Iterator[Json]:
        """The stream's events for the tokens that have come since the last time."""
        for index, request in enumerate(self.requests):
            while request.unread:
                choices = self._read(index, chunk := request.unread.popleft())
                if chunk.guessed_by and choices:
                    choices[0]["guessed_by"] = chunk.guessed_by
                events = [self._event(index, choice) for choice in choices]
                if chunk.output:
                    events[-1]["speculation"] = self._figures([request])
                yield from events

    def closing(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield self._envelope(self.chunk_object, []) | {"usage": self._usage()}

    def whole(self) -> Json:
        """Once every request has finished."""
        for _ in self.read_new():
            pass
        choices = [{"index": index, **self._whole_choice(index)} for index in range(len(self.requests))]
        reply = self._envelope(self.whole_object, choices)
        return reply | {"usage": self._usage(), "speculation": self._figures(self.requests)}

    @abstractmethod
    def _read(self, index: int, chunk: Chunk) -> list[Json]: ...

    @abstractmethod
    def _whole_choice(self, index: int) -> Json: ...

    def _prompt_entries(self, request: Request) -> int:
        """What the prompt adds to a choice."""
        return 0

    def _sampling(self, **own: Any) -> Sampling:
        body = self._body
        chosen = {name: value for name in _SAME_NAMES if (value := getattr(body, name)) is not None}
        if body.top_k is not None:
            chosen["top_k"] = max(0, body.top_k)
        if body.logit_bias is not None:
            chosen["logit_bias"] = _by_token(body.logit_bias)
        if (form := body.response_format) and form.type == "json_schema":
            if form.json_schema is None:
                raise ApiError("response_format.json_schema is required", "response_format.json_schema")
            limits.check_schema("response_format.json_schema.schema", form.json_schema.schema_)
            chosen["json_schema"] = form.json_schema.schema_
        elif form:
            chosen["json_mode"] = form.type == "json_object"
        if chosen.keys() & _NO_GRAMMAR:
            chosen = _NO_GRAMMAR | chosen
        return with_options(self._service.defaults, chosen | own)

    def _compile(self, rules: str | None, thinking: Thinking | None, param: str | None = None) -> Grammar | None:
        if not rules:
            return None
        param = param or ("regex" if self._body.regex else "response_format")
        with _blaming(param):
            grammar = Grammar(self._model, rules, thinking, self._extras.owner, not self._service.defers_grammars)
        self._grammars.append((grammar, param))
        return grammar

    def _add_samples(self, prompt: list[int], sampling: Sampling, extras: Extras) -> None:
        biases = len(self._body.logit_bias or ())
        if biases * (len(self.requests) + self._body.n) > limits.BIASES:
            message = f"logit_bias's entries times the choices come to more than {limits.BIASES:,}: ask for fewer"
            raise ApiError(message, "logit_bias")
        sampling = self._fit_logprobs(len(prompt), sampling, extras.score_prompt)
        self._fixed_bytes += self._body.n * (_REQUEST_BYTES + len(prompt) * _PROMPT_TOKEN_BYTES + biases * _BIAS_BYTES)
        samples = []
        if sampling.seed is None:
            sampling = replace(sampling, seed=self._caller.seed + len(self.requests))
        for number in range(self._body.n):
            own = replace(extras, sample_index=self._caller.row + (number << 32))
            samples.append(self._service.decoder.request(prompt, sampling, own))
        for number, sample in enumerate(samples):  # earlier samples are ahead, so they come first
            others = (samples[number - back] for back in range(1, min(len(samples), _MOST_SIBLINGS + 1)))
            sample.siblings = [other.tokens for other in others]
        self.requests += samples

    def _fit_logprobs(self, prompt_length: int, sampling: Sampling, scores_prompt: bool) -> Sampling:
        """Counts one prompt's log-probabilities against the limit, which also ends an answer with no max_tokens."""
        if sampling.logprobs is None:
            return sampling
        self._entries_per_token = sampling.logprobs + 1
        per_position = self._entries_per_token * self._body.n
        scored = prompt_length if scores_prompt else 0
        room = (limits.LOGPROBS - self._most_logprobs) // per_position - scored
        longest = min(sampling.max_tokens or self._context, self._context - prompt_length)
        if longest > room:
            if sampling.max_tokens is not None or room < max(1, sampling.min_tokens):
                advice = "lower n, max_tokens or the number of logprobs, or score fewer tokens at once"
                message = f"the reply could hold more than {limits.LOGPROBS:,} log-probabilities: {advice}"
                raise ApiError(message, "logprobs")
            longest = room
            sampling = replace(sampling, max_tokens=room)
        self._most_logprobs += (scored + longest) * per_position
        return sampling

    def _speculates(self) -> bool:
        if not isinstance(asked := self._body.speculate, bool):
            recipe = self._service.decoder.name
            raise ApiError(f"speculate must be true or false: the server's recipe is {recipe}", "speculate")
        return asked

    def _prediction(self) -> Tracker | None:
        if not (self._body.prediction and self._body.prediction.content):
            return None
        try:
            tokens = self._tokenizer.encode_answer(self._body.prediction.content, self._context)
        except TooLongError:
            tokens = []
        if not 0 < len(tokens) <= self._context:
            raise ApiError(f"prediction is longer than the context of {self._context} tokens: shorten it", "prediction")
        return Tracker(tokens)

    def _event(self, index: int, choice: Json) -> Json:
        event = self._envelope(self.chunk_object, [{"index": index, "logprobs": None, "finish_reason": None, **choice}])
        return event | {"usage": None} if self._body.stream_options.include_usage else event

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        caller, model = self._caller, self._service.model_name
        own_id = f"{self.id_prefix}-{caller.reply_id}"
        return {"id": own_id, "object": kind, "created": caller.created, "model": model, "choices": choices}

    def _said(self, request: Request) -> int:
        return request.generated

    def _usage(self) -> Json:
        prompts = [request.stats for request in self.requests[:: self._body.n]]
        read, said = sum(stats.prompt_tokens for stats in prompts), sum(map(self._said, self.requests))
        accepted = predicted = 0
        if tracker := self._extras.prediction:
            predicted = len(tracker.prediction) * len(self.requests)
            accepted = sum(tracker.count_matched(r.tokens[r.prompt_length :]) for r in self.requests)
        return {
            "prompt_tokens": read,
            "completion_tokens": said,
            "total_tokens": read + said,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in prompts)},
            "completion_tokens_details": {
                "reasoning_tokens": self._reasoning_tokens,
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": predicted - accepted,
            },
        }

    def _figures(self, requests: Sequence[Request]) -> Json:
        stats = [request.stats for request in requests]
        sources: dict[str, dict[str, int]] = {}
        for each in stats:
            for source, drafted in each.drafted_by.items():
                counts = sources.setdefault(source, {"drafted": 0, "accepted": 0})
                counts["drafted"] += sum(drafted)
                counts["accepted"] += sum(each.accepted_by.get(source, ()))
        return {
            "recipe": self._service.decoder.name if self._extras.speculate else "off",
            "guarantee": self._service.decoder.loop.verifier.guarantee,
            "tokens": sum(map(self._said, requests)),
            "passes": sum(each.passes for each in stats),
            "drafted": sum(each.drafted for each in stats),
            "accepted": sum(each.accepted for each in stats),
            "preemptions": sum(each.preemptions for each in stats),
            "drafters": sources,
            "first_token_seconds": min(each.first_token_seconds for each in stats),
            "decode_seconds": max(each.decode_seconds for each in stats),
        }


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except EngineError:
        raise
    except ForerunError as error:
        raise ApiError(str(error), param) from None


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def finite(logprob: float) -> float:
    return logprob if logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def _by_token(biases: Mapping[str, float]) -> dict[int, float]:
    try:
        return {int(token): bias for token, bias in biases.items()}
    except ValueError:
        raise ApiError('logit_bias must map token ids to numbers, as in {"50": -100}', "logit_bias") from None
