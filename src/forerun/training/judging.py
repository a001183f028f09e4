"""Right and wrong answers, and the target's states as it reads them."""

import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from forerun.backends.base import PREFILL_ROWS, PassSpec, chain_rows
from forerun.backends.branches import prefill
from forerun.backends.state.prefixes import common_prefix
from forerun.bench.arithmetic import Sum, arithmetic_questions, draw_problem
from forerun.bench.prompts import Question
from forerun.engine.store import ModelStore
from forerun.errors import ForerunError, TooLongError
from forerun.prompts.reader import read_rows
from forerun.training.examples import DecisionData
from forerun.training.plan import Plan
from forerun.training.session import Session
from forerun.tree import Floats

_BUILT_IN_PAIRS = 2000
_HELD_OUT_EVERY = 8
_OPENINGS = ("", "Let's work it out. ", "We go step by step.\n\n", "Here is how to find it:\n")
_STEPS = ("{} gives {}. ", "{} = {}.\n", "We have {} = {}. ", "That is {}, which equals {}. ", "Calculate {} = {}\n\n")
_ENDINGS = ("The answer is {}.", "So the result is {}.", "Therefore, it is {}.", "Answer: {}")


class Pair(NamedTuple):
    question: Question
    right: str
    wrong: str


def load_pairs(plan: Plan) -> list[Pair]:
    if plan.prompts is None:
        return list(_planted(random.Random(plan.seed + 1)))
    pairs = []
    for row in read_rows(plan.prompts, ("right", "wrong", "system"), plan.columns):
        try:
            prompt, right, wrong = row.prompt(), row.label("right"), row.label("wrong")
            if not (right and wrong and right != wrong):
                raise ForerunError('a judge needs a "right" and a "wrong" answer that differ')
        except ForerunError as error:
            raise ForerunError(f"{plan.prompts}, {row.place}: {error}") from None
        text, messages = (prompt, None) if isinstance(prompt, str) else ("", prompt)
        pairs.append(Pair(Question(str(row.line), "judged", text, messages=messages), right, wrong))
    if len(pairs) < 2:
        raise ForerunError(f"{plan.prompts} has one pair: give more, so that some can be held out")
    random.Random(plan.seed).shuffle(pairs)
    return pairs


def read_pairs(session: Session, pairs: Sequence[Pair], until: float) -> tuple[list[DecisionData], list[DecisionData]]:
    """Every token of the right answer is sound, and the first at which the wrong one differs is a fault."""
    models, learned, held_out = session.models, list[DecisionData](), list[DecisionData]()
    models.load_target()
    tokenizer = models.model.tokenizer
    for number, (question, right, wrong) in enumerate(pairs[: session.plan.answers]):
        if session.work.seconds > until and learned and not session.plan.answers:
            break
        try:
            prompt = tokenizer.encode(question.prompt(tokenizer), models.context)
        except TooLongError:
            continue
        sound, faulty = (own[: models.context - len(prompt)] for own in tokenizer.encode_all([right, wrong]))
        if (fault := common_prefix(sound, faulty)) < len(faulty) and sound:
            states = [
                _states(models, prompt, sound),
                _states(models, prompt + faulty[:fault], faulty[fault : fault + 1]),
            ]
            labels = np.array([1] * len(sound) + [0], np.float32)
            (learned if number % _HELD_OUT_EVERY else held_out).append(DecisionData(np.concatenate(states), labels))
        session.show(f"Reading: {number + 1} pairs of answers", now=False)
    if not learned:
        raise ForerunError("no pair fits the context with a wrong answer that departs from the right one: give others")
    return learned, held_out


def _states(models: ModelStore, before: list[int], tokens: list[int]) -> Floats:
    target = models.target
    spec = PassSpec(taps=[models.model.dimensions.final])
    parts = []
    cache = target.open(before)
    try:
        if not (prefill(target, cache, before) and target.reserve(cache, len(tokens))):
            raise ForerunError("there is no room for a pair of answers: raise memory")
        for start in range(0, len(tokens), PREFILL_ROWS):
            chunk = tokens[start : start + PREFILL_ROWS]
            ((_, states),) = target.forward([chain_rows(cache, chunk)], spec)
            assert states is not None
            parts.append(states[0])
            target.commit(cache, chunk)
    finally:
        target.close(cache)
    return np.concatenate(parts)


def _planted(rng: random.Random) -> Iterator[Pair]:
    """Worked answers to problems that the benchmark does not ask. The wrong one has a slip in a number or a sign."""
    asked = {question.text for question in arithmetic_questions(200)}
    for place in range(_BUILT_IN_PAIRS):
        text, sums = draw_problem(rng, place)
        if text in asked:
            continue
        opening, forms, ending = rng.choice(_OPENINGS), rng.choices(_STEPS, k=len(sums)), rng.choice(_ENDINGS)
        slipped, at = list(sums), rng.randrange(len(sums))
        slipped[at] = _slip(sums[at], rng)
        right, wrong = (
            opening + "".join(form.format(own.left_side, own.result) for form, own in zip(forms, steps, strict=True))
            for steps in (sums, slipped)
        )
        yield Pair(Question(str(place), "arithmetic", text), right + ending.format(sums[-1].result), wrong)


def _slip(step: Sum, rng: random.Random) -> Sum:
    field = rng.choice(("first", "sign", "second", "result", "result"))
    if field == "sign":
        return step._replace(sign=rng.choice([sign for sign in "+-*/" if sign != step.sign]))
    value = getattr(step, field)
    others = [
        value + change for change in (-20, -10, -3, -2, -1, 1, 2, 3, 10, 20, value) if change and value + change >= 0
    ]
    return step._replace(**{field: rng.choice(others)})
