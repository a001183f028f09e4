"""Data for the judge head: pairs of a right and a wrong answer, and the target's hidden states over them."""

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

RACED_PROBLEMS = 200  # on which a new judge is measured, so it must not learn from them
_BUILT_IN_PAIRS = 2000
_HELD_OUT_EVERY = 8
_SLIPS = (-20, -10, -3, -2, -1, 1, 2, 3, 10, 20)  # by which a wrong number is off, unless it is doubled
_OPENINGS = ("", "Let's work it out. ", "We go step by step.\n\n", "Here is how to find it:\n")
_STEPS = ("{} gives {}. ", "{} = {}.\n", "We have {} = {}. ", "That is {}, which equals {}. ", "Calculate {} = {}\n\n")
_ENDINGS = ("The answer is {}.", "So the result is {}.", "Therefore, it is {}.", "Answer: {}")


class Pair(NamedTuple):
    question: Question
    right: str
    wrong: str


def load_pairs(plan: Plan) -> list[Pair]:
    if plan.prompts is None:
        return list(_built_in_pairs(random.Random(plan.seed + 1)))
    pairs = []
    for row in read_rows(plan.prompts, ("right", "wrong", "system"), plan.columns):
        try:
            prompt = row.prompt()
            right = row.label("right")
            wrong = row.label("wrong")
            if not (right and wrong and right != wrong):
                raise ForerunError('a judge needs a "right" and a "wrong" answer that differ')
        except ForerunError as error:
            raise ForerunError(f"{plan.prompts}, {row.place}: {error}") from None
        if isinstance(prompt, str):
            question = Question(str(row.line), "judged", prompt)
        else:
            question = Question(str(row.line), "judged", "", messages=prompt)
        pairs.append(Pair(question, right, wrong))
    if len(pairs) < 2:
        raise ForerunError(f"{plan.prompts} has one pair: give more, so that some can be held out")
    random.Random(plan.seed).shuffle(pairs)
    return pairs


def label_pairs(session: Session, pairs: Sequence[Pair], until: float) -> tuple[list[DecisionData], list[DecisionData]]:
    """As many as there is time for: those to learn from, and those that are held out."""
    session.models.load_target()
    learned: list[DecisionData] = []
    held_out: list[DecisionData] = []
    for number, pair in enumerate(pairs[: session.plan.answers]):
        if session.work.seconds > until and learned and not session.plan.answers:
            break
        if data := _label(session.models, pair):
            destination = learned if number % _HELD_OUT_EVERY else held_out
            destination.append(data)
        session.show_progress(f"Prefill: {number + 1} pairs of answers")
    if not learned:
        raise ForerunError("no pair fits the context with a wrong answer that departs from the right one: give others")
    return learned, held_out


def _label(models: ModelStore, pair: Pair) -> DecisionData | None:
    """Every token of the right answer gets a 1, and the first at which the wrong one differs gets a 0."""
    tokenizer = models.model.tokenizer
    try:
        prompt = tokenizer.encode(pair.question.prompt(tokenizer), models.context)
    except TooLongError:
        return None
    room = models.context - len(prompt)
    right, wrong = (tokens[:room] for tokens in tokenizer.encode_all([pair.right, pair.wrong]))
    slip = common_prefix(right, wrong)
    if not right or slip == len(wrong):
        return None
    right_states = _states(models, prompt, right)
    slip_state = _states(models, prompt + wrong[:slip], [wrong[slip]])
    labels = np.array([1] * len(right) + [0], np.float32)
    return DecisionData(np.concatenate([right_states, slip_state]), labels)


def _states(models: ModelStore, before: list[int], tokens: list[int]) -> Floats:
    """The final hidden state at each of `tokens`."""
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


def _built_in_pairs(rng: random.Random) -> Iterator[Pair]:
    """Worked answers to problems that the benchmark does not ask. The wrong one has a slip in a number or a sign."""
    asked = {question.text for question in arithmetic_questions(RACED_PROBLEMS)}
    for number in range(_BUILT_IN_PAIRS):
        text, sums = draw_problem(rng, number)
        if text in asked:
            continue
        opening = rng.choice(_OPENINGS)
        forms = rng.choices(_STEPS, k=len(sums))
        ending = rng.choice(_ENDINGS)
        at = rng.randrange(len(sums))
        slipped = [*sums[:at], _slip(sums[at], rng), *sums[at + 1 :]]
        right = opening + _worked(forms, sums) + ending.format(sums[-1].result)
        wrong = opening + _worked(forms, slipped)
        yield Pair(Question(str(number), "arithmetic", text), right, wrong)


def _worked(forms: Sequence[str], sums: Sequence[Sum]) -> str:
    return "".join(form.format(step.left_side, step.result) for form, step in zip(forms, sums, strict=True))


def _slip(step: Sum, rng: random.Random) -> Sum:
    field = rng.choice(("first", "sign", "second", "result", "result"))
    if field == "sign":
        return step._replace(sign=rng.choice([sign for sign in "+-*/" if sign != step.sign]))
    value = getattr(step, field)
    others = [value + change for change in (*_SLIPS, value) if change and value + change >= 0]
    return step._replace(**{field: rng.choice(others)})
