"""Speculation within the drafter (Spector and Ré, 2023): a cheap source guesses what the draft model will say."""

from collections.abc import Sequence

from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses, Source
from forerun.drafting.wrapper import Wrapper
from forerun.errors import check_integer


class Staged(Wrapper):
    """Gives the guesses of `source` unchanged, in fewer of its passes."""

    def __init__(self, source: Source, helper: Source, length: int = 4) -> None:
        super().__init__(source)
        self.parts = (source, helper)
        self._source = source
        self._helper = helper
        self._length = check_integer("length", length, 1, 32)

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        self.prepare(queries)
        return self._source.guess(queries, count)

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        return self._source.confidence(query, guesses)

    def prepare(self, queries: Sequence[DraftQuery]) -> None:
        """Runs the source at these branches, and in the same pass along the helper's chain after each."""
        tips = [query for query in queries if not self.is_prepared(query)]
        wanted = list(tips)
        for _ in range(self._length):
            tips = [query for query in tips if len(query.branch) + 1 < query.request.depth_limit]
            answers = zip(tips, self._helper.guess(tips, 1), strict=True)
            tips = [
                DraftQuery(query.request, (*query.branch, guesses.tokens[0]))
                for query, guesses in answers
                if guesses.tokens
            ]
            wanted += tips
        self._source.prepare(wanted)

    def is_prepared(self, query: DraftQuery) -> bool:
        return self._source.is_prepared(query)

    def backlog(self, request: DraftRequest) -> int | None:
        return self._source.backlog(request)
