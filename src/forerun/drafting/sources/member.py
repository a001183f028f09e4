"""A member of a composed target as its drafter. What it computes for a guess also serves to verify it."""

from collections.abc import Sequence

from forerun.backends.composed.backend import ComposedTarget, Query
from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses, Source
from forerun.drafting.from_logits import confidence_from, guesses_from
from forerun.errors import check_integer
from forerun.tree import Branch, Floats


class MemberSource(Source):
    """`place` counts the target's models in the order written, from 0."""

    def __init__(self, composed: ComposedTarget, place: int, sample: bool = False) -> None:
        members = composed.formula.members()
        self._member = members[check_integer("place", place, 0, len(members) - 1)]
        self._composed = composed
        self.name = f"member-{place}"
        self.samples = sample

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        pairs = zip(queries, self._logits(queries), strict=True)
        return [guesses_from(logits, query, count, self.samples) for query, logits in pairs]

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        (logits,) = self._logits([query])  # the member remembers them
        return confidence_from(logits, query, guesses)

    def _logits(self, queries: Sequence[DraftQuery]) -> list[Floats]:
        branches: dict[DraftRequest, list[Branch]] = {}
        for request, branch in queries:
            branches.setdefault(request, []).append(branch)
        member_queries = [
            Query(request.cache, request.tokens, wanted) for request, wanted in branches.items() if request.cache
        ]
        answers = dict(zip(branches, self._composed.backend.ask(member_queries, [self._member]), strict=True))
        return [answers[query.request][self._member][query.branch] for query in queries]
