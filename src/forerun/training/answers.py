"""Has the target answer the prompts, over and over, with other noise each time."""

import logging
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from forerun.backends.native.loader import NativeLoader
from forerun.bench.prompts import Question, load_questions
from forerun.drafting.base import Drafter, DraftRequest
from forerun.engine.decoder import Decoder
from forerun.engine.extras import Extras
from forerun.engine.request import Request
from forerun.engine.scheduler import MOST_RUNNING
from forerun.engine.store import ModelStore
from forerun.errors import ForerunError, TooLongError
from forerun.models.tensors import FLOAT_BYTES
from forerun.sampling.options import Sampling
from forerun.training.examples import DecisionData, Example, Keep
from forerun.training.plan import Plan
from forerun.verifying.base import Verifier

_MOST_HELD_OUT = 24  # prompts
_PROMPTS_PER_HELD_OUT = 10
_HELD_OUT_EVERY = 8  # answers, until each held-out prompt has had one
# Hotter than most use, since a drafter learns more from varied text. The labels are the raw distributions in any case.
_TEMPERATURE = 0.8
_SAMPLED_EVERY = 3  # of a decision head's answers; the others are greedy
_LEAST_TRIED = 64  # prompts, before a run with no answers gives up
_WORTH_KEEPING = 16  # tokens of an answer that is cut short

log = logging.getLogger("forerun")


class Prompts:
    """Numbers the answers. Those to held-out prompts come early, but not all first, for a short run's sake."""

    def __init__(self, plan: Plan) -> None:
        questions = load_questions(plan.prompts, columns=plan.columns)
        distinct = list({repr(question.conversation()): question for question in questions}.values())
        if len(distinct) < 2:
            raise ForerunError(f"{plan.prompts} has one prompt: give more, so that some can be held out")
        self.checksum = zlib.crc32(ascii([question.conversation() for question in distinct]).encode())
        random.Random(plan.seed).shuffle(distinct)
        count = min(_MOST_HELD_OUT, max(1, len(distinct) // _PROMPTS_PER_HELD_OUT))
        self.held_out = distinct[:count]
        self.learned_from = distinct[count:]

    def is_held_out(self, number: int) -> bool:
        return number % _HELD_OUT_EVERY == 0 and number // _HELD_OUT_EVERY < len(self.held_out)

    def question(self, number: int) -> Question:
        if self.is_held_out(number):
            return self.held_out[number // _HELD_OUT_EVERY]
        held_out_before = min(len(self.held_out), number // _HELD_OUT_EVERY + 1)
        return self.learned_from[(number - held_out_before) % len(self.learned_from)]


class Answer(NamedTuple):
    number: int
    tokens: int
    item: Example | DecisionData


class Answerer(NamedTuple):
    """All that a process needs to give answers. It can be sent to another."""

    prompts: Prompts
    sampling: Callable[[int], Sampling]  # by the answer's number
    parts: Callable[[ModelStore, Keep], tuple[Drafter, Verifier]]
    draft: Path | None = None  # in place of the engine's

    def decoder(self, models: ModelStore, keep: Callable[[Answer], None]) -> Decoder:
        def kept(request: DraftRequest, item: Example | DecisionData) -> None:
            keep(Answer(int(request.owner), len(request.tokens) - request.prompt_length, item))

        models = models.with_draft(self.draft, lasting=False) if self.draft else models
        return Decoder(models, "answers", *self.parts(models, kept))

    def answer(self, decoder: Decoder, numbers: Iterable[int], enough: Callable[[int], bool]) -> None:
        """`enough` is told how many unfinished answers would be worth keeping.

        A request's owner is its number, so that none skips a shared prefix and with it that prefix's states.
        """
        requests = _requests(decoder, self.prompts, numbers, self.sampling)
        running: list[Request] = []
        try:
            while not enough(sum(map(_is_worth_keeping, running))):
                for request in running:
                    if request.error:
                        raise request.error
                running = [request for request in running if not request.finished]
                for request in islice(requests, MOST_RUNNING - len(running)):
                    running.append(request)
                    decoder.loop.add(request)
                if not running:
                    break
                decoder.loop.step()
                decoder.forget()
        finally:
            for request in running:
                request.cancelled = True
            decoder.loop.settle()


class Deadline:
    """However short the time, it waits for two answers, unless many have been tried in vain."""

    def __init__(self, is_late: Callable[[], bool], answers: int) -> None:
        self.answers = answers  # that have been kept
        self._is_late = is_late
        self._tried = 0

    def watch(self, numbers: Iterable[int]) -> Iterator[int]:
        for number in numbers:
            self._tried += 1
            yield number

    def has_come(self, begun: int = 0) -> bool:
        """`begun` counts the unfinished answers that would be kept."""
        return self._is_late() and (self.answers + begun > 1 or self._tried > _LEAST_TRIED)


def open_models(options: dict[str, Any]) -> ModelStore:
    """In 8 bits if it may: twice the tokens, with nearly the same states and distributions."""
    models = ModelStore(**options)
    is_float = isinstance(models.loader, NativeLoader) and models.packed in FLOAT_BYTES
    coarser: dict[str, Any] = options | {"weights": "q8"}
    return ModelStore(**coarser) if is_float and options["weights"] == "auto" else models


def sampled(plan: Plan, number: int) -> Sampling:
    return Sampling(temperature=_TEMPERATURE, max_tokens=plan.max_tokens, seed=plan.seed)


def mostly_greedy(plan: Plan, number: int) -> Sampling:
    """One head serves greedy and sampled requests."""
    return (
        sampled(plan, number) if number % _SAMPLED_EVERY == 1 else Sampling(temperature=0, max_tokens=plan.max_tokens)
    )


def _is_worth_keeping(request: Request) -> bool:
    return not request.finished and request.generated >= _WORTH_KEEPING


def _requests(
    decoder: Decoder, prompts: Prompts, numbers: Iterable[int], sampling: Callable[[int], Sampling]
) -> Iterator[Request]:
    warned = False
    failures_in_a_row = 0
    for number in numbers:
        question = prompts.question(number)
        try:
            prompt = question.prompt(decoder.models.model.tokenizer)
            extras = Extras(owner=str(number), sample_index=number)
            yield decoder.request(prompt, sampling(number), extras)
            failures_in_a_row = 0
        except ForerunError as error:
            if not warned:
                log.warning("Leaving out the prompts that the model cannot take, such as %s: %s", question.id, error)
            warned = True
            failures_in_a_row += 1
            if failures_in_a_row > len(prompts.learned_from) + len(prompts.held_out):
                fault = "are too long for" if isinstance(error, TooLongError) else "do not suit"
                raise ForerunError(f"the prompts {fault} the model: {error}") from None
