"""EESD's control of a chain's length (Liu et al., 2024)."""

import random

from forerun.drafting.base import DraftRequest, Source, Step
from forerun.drafting.growth.chain import Chain


class Thompson(Chain):
    """After each token it draws a chance from the request's Beta posterior of acceptance, and goes on with that."""

    learns = True

    def __init__(self, sources: list[Source], length: int) -> None:
        super().__init__(sources, length)
        self._random, self._counts = random.Random(0), dict[DraftRequest, tuple[int, int]]()

    def fixed_plan(self) -> None:
        """Its length changes from step to step."""

    def length_for(self, request: DraftRequest) -> int:
        length, counts = 1, self._counts.get(request, (1, 1))
        while length < self._length and self._random.random() < self._random.betavariate(*counts):
            length += 1
        return length

    def observe(self, step: Step) -> None:
        super().observe(step)
        for outcome in step.outcomes:
            accepted, rejected = self._counts.get(outcome.subject, (1, 1))
            path = outcome.tree.path(outcome.said)
            self._counts[outcome.subject] = accepted + len(path) - 1, rejected + (len(path) < len(outcome.tree))

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._counts.pop(request, None)
