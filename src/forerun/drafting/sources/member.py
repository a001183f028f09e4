"""A member of a composed target as its drafter. What it computes for a guess also serves the verdict."""

from collections.abc import Sequence

from forerun.backends.composed.backend import ComposedTarget, Query
from forerun.drafting.base import Ask, Confidence, Guesses, Source, Subject
from forerun.drafting.from_logits import confidence_from, guesses_from
from forerun.errors import check_integer
from forerun.tree import Branch, Floats


class MemberSource(Source):
    """`place` counts the target's models in the order written, from 0."""

    def __init__(self, composed: ComposedTarget, place: int, sample: bool = False) -> None:
        members = composed.formula.members()
        self._member = members[check_integer("place", place, 0, len(members) - 1)]
        self._composed, self.name, self.samples = composed, f"member-{place}", sample

    def guess(self, asks: Sequence[Ask], count: int) -> list[Guesses]:
        pairs = zip(asks, self._logits(asks), strict=True)
        return [guesses_from(logits, ask, count, self.samples) for ask, logits in pairs]

    def confidence(self, ask: Ask, guesses: Guesses) -> Confidence:
        (logits,) = self._logits([ask])  # the member remembers them
        return confidence_from(logits, ask, guesses)

    def _logits(self, asks: Sequence[Ask]) -> list[Floats]:
        branches: dict[Subject, list[Branch]] = {}
        for subject, branch in asks:
            branches.setdefault(subject, []).append(branch)
        queries = [Query(subject.cache, subject.tokens, own) for subject, own in branches.items() if subject.cache]
        answers = dict(zip(branches, self._composed.backend.ask(queries, [self._member]), strict=True))
        return [answers[ask.subject][self._member][ask.branch] for ask in asks]
