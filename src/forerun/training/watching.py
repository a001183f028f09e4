"""Drafters that note what a decision head would have seen, and what the target then said."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, Guesses, Source, Step
from forerun.drafting.growth.chain import Chain
from forerun.drafting.resources import Resources
from forerun.drafting.trained.estimated import describe_guesses
from forerun.drafting.trained.predicted import RootChain
from forerun.training.examples import DecisionData, Keep
from forerun.training.sources import given_source
from forerun.tree import Floats
from forerun.verifying.base import Verifier
from forerun.verifying.keyed import Keyed

_JUDGED_LENGTH, _LONGEST_CHAIN = 3, 8


def watched(kind: str, resources: Resources, keep: Keep) -> tuple[Drafter, Verifier]:
    source = given_source(resources)
    return WatchedLengths(resources, source, keep) if kind == "adaeagle" else WatchedGuesses(
        kind, source, keep
    ), Keyed()


class _Tally:
    def __init__(self, keep: Keep) -> None:
        self._keep, self.rows = keep, defaultdict[DraftRequest, list[tuple[Floats, float]]](list)

    def close(self, request: DraftRequest) -> None:
        if rows := self.rows.pop(request, None):
            self._keep(request, DecisionData(*(np.array(column, np.float32) for column in zip(*rows, strict=True))))


class _Describing(Source):
    def __init__(self, kind: str, source: Source) -> None:
        self._kind, self._source, self.parts = kind, source, (source,)
        self.seen: dict[DraftQuery, tuple[int, Floats]] = {}  # in this step
        if kind == "specdec++":
            source.keep_states()

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        answers, features = describe_guesses(self._kind, self._source, queries, count)
        self.seen |= {queries[place]: (answers[place].tokens[0], own) for place, own in features.items()}
        return answers


class WatchedGuesses(Chain):
    """A guess counts only if all before it were accepted, as it will when the head is used."""

    def __init__(self, kind: str, source: Source, keep: Keep) -> None:
        self._describing, self._tally = _Describing(kind, source), _Tally(keep)
        super().__init__([self._describing], _JUDGED_LENGTH)

    def observe(self, step: Step) -> None:
        super().observe(step)
        for outcome in step.outcomes:
            for depth, token in enumerate(outcome.said):
                if seen := self._describing.seen.get(DraftQuery(outcome.subject, tuple(outcome.said[:depth]))):
                    self._tally.rows[outcome.subject].append((seen[1], seen[0] == token))
        self._describing.seen = {}

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._tally.close(request)


class WatchedLengths(RootChain):
    def __init__(self, resources: Resources, source: Source, keep: Keep) -> None:
        super().__init__(resources, [source], _LONGEST_CHAIN)
        self._tally, self._seen = _Tally(keep), dict[DraftRequest, Floats | None]()

    def length_for(self, request: DraftRequest) -> int:
        self._seen[request] = self.features(request)
        return self._length

    def observe(self, step: Step) -> None:
        super().observe(step)
        for outcome in step.outcomes:
            if (features := self._seen.get(outcome.subject)) is not None:
                self._tally.rows[outcome.subject].append((features, len(outcome.tree.path(outcome.said)) - 1))
        self._seen = {}

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._tally.close(request)
