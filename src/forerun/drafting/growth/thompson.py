"""EESD's control of a chain's length (Liu et al., 2024)."""

import random

from forerun.drafting.base import DraftRequest, Source, Step
from forerun.drafting.growth.chain import Chain

_UNIFORM_PRIOR = (1, 1)  # the parameters of a Beta distribution: acceptances and rejections


class Thompson(Chain):
    """After each token it draws a chance from the request's Beta posterior of acceptance, and goes on with that."""

    learns = True

    def __init__(self, sources: list[Source], length: int) -> None:
        super().__init__(sources, length)
        self._random = random.Random(0)
        self._posteriors: dict[DraftRequest, tuple[int, int]] = {}

    def fixed_plan(self) -> None:
        """Its length changes from step to step."""

    def length_for(self, request: DraftRequest) -> int:
        accepted, rejected = self._posteriors.get(request, _UNIFORM_PRIOR)
        length = 1
        while length < self._length and self._random.random() < self._random.betavariate(accepted, rejected):
            length += 1
        return length

    def observe(self, step: Step) -> None:
        super().observe(step)
        for outcome in step.outcomes:
            accepted, rejected = self._posteriors.get(outcome.subject, _UNIFORM_PRIOR)
            path = outcome.tree.path(outcome.said)
            accepted += len(path) - 1
            if len(path) < len(outcome.tree):
                rejected += 1
            self._posteriors[outcome.subject] = (accepted, rejected)

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._posteriors.pop(request, None)
