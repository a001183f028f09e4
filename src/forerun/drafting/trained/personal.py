"""Lets each owner have its own weights of a drafter."""

from collections.abc import Mapping, Sequence

from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses, Source
from forerun.drafting.wrapper import Wrapper
from forerun.tree import Floats


class Personal(Wrapper):
    """An owner without a source of its own gets the common one. Sources are swapped only while no request runs."""

    def __init__(self, source: Source, table: object) -> None:
        """`table` describes the source in the recipe, so that others like it can be built."""
        super().__init__(source)
        self.common = source
        self.by_owner: dict[str, Source] = {}
        self.table = table
        self.needs_states = source.needs_states

    def start(self) -> None:
        self.common.start()

    def observe_states(self, request: DraftRequest, position: int, states: Mapping[int, Floats]) -> None:
        self._source_of(request).observe_states(request, position, states)

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        answers = {source: iter(source.guess(group, count)) for source, group in self._by_source(queries).items()}
        return [next(answers[self._source_of(query.request)]) for query in queries]

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        return self._source_of(query.request).confidence(query, guesses)

    def prepare(self, queries: Sequence[DraftQuery]) -> None:
        for source, group in self._by_source(queries).items():
            source.prepare(group)

    def is_prepared(self, query: DraftQuery) -> bool:
        return self._source_of(query.request).is_prepared(query)

    def backlog(self, request: DraftRequest) -> int | None:
        return self._source_of(request).backlog(request)

    def finish(self, request: DraftRequest) -> None:
        self._source_of(request).finish(request)

    def _source_of(self, request: DraftRequest) -> Source:
        return self.by_owner.get(request.owner, self.common)

    def _by_source(self, queries: Sequence[DraftQuery]) -> dict[Source, list[DraftQuery]]:
        groups: dict[Source, list[DraftQuery]] = {}
        for query in queries:
            groups.setdefault(self._source_of(query.request), []).append(query)
        return groups
