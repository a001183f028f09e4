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

_GUESSES_PER_STEP = 3  # deeper ones are seldom reached, so they would give few labels
_LONGEST_CHAIN = 8  # that adaeagle learns to ask for


def watched(kind: str, resources: Resources, keep: Keep) -> tuple[Drafter, Verifier]:
    source = given_source(resources)
    if kind == "adaeagle":
        return WatchedLengths(resources, source, keep), Keyed()
    return WatchedGuesses(kind, source, keep), Keyed()


class _Collector:
    """Gathers each request's features and labels, and hands them on when it ends."""

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self._rows = defaultdict[DraftRequest, list[tuple[Floats, float]]](list)

    def add(self, request: DraftRequest, features: Floats, label: float) -> None:
        self._rows[request].append((features, label))

    def close(self, request: DraftRequest) -> None:
        if rows := self._rows.pop(request, None):
            features, labels = zip(*rows, strict=True)
            self._keep(request, DecisionData(np.array(features, np.float32), np.array(labels, np.float32)))


class _Describing(Source):
    def __init__(self, kind: str, source: Source) -> None:
        self.parts = (source,)
        self._kind = kind
        self._source = source
        self.seen: dict[DraftQuery, tuple[int, Floats]] = {}  # in this step: each query's first guess, and its features
        if kind == "specdec++":
            source.keep_states()

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        answers, features = describe_guesses(self._kind, self._source, queries, count)
        for index, guess_features in features.items():
            self.seen[queries[index]] = answers[index].tokens[0], guess_features
        return answers


class WatchedGuesses(Chain):
    """A guess counts only if all before it were accepted, as it will when the head is used."""

    def __init__(self, kind: str, source: Source, keep: Keep) -> None:
        self._describing = _Describing(kind, source)
        self._collector = _Collector(keep)
        super().__init__([self._describing], _GUESSES_PER_STEP)

    def observe(self, step: Step) -> None:
        super().observe(step)
        for outcome in step.outcomes:
            for depth, token in enumerate(outcome.said):
                if seen := self._describing.seen.get(DraftQuery(outcome.subject, tuple(outcome.said[:depth]))):
                    guess, features = seen
                    self._collector.add(outcome.subject, features, label=guess == token)
        self._describing.seen = {}

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._collector.close(request)


class WatchedLengths(RootChain):
    def __init__(self, resources: Resources, source: Source, keep: Keep) -> None:
        super().__init__(resources, [source], _LONGEST_CHAIN)
        self._collector = _Collector(keep)
        self._seen: dict[DraftRequest, Floats | None] = {}  # in this step

    def length_for(self, request: DraftRequest) -> int:
        self._seen[request] = self.features(request)
        return self._length

    def observe(self, step: Step) -> None:
        super().observe(step)
        for outcome in step.outcomes:
            if (features := self._seen.get(outcome.subject)) is not None:
                accepted = len(outcome.tree.path(outcome.said)) - 1
                self._collector.add(outcome.subject, features, label=accepted)
        self._seen = {}

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._collector.close(request)
