"""AdaEAGLE (Zhang et al., 2024): a head says beforehand how long each chain should be."""

from collections.abc import Mapping

import numpy as np

from forerun.backends.base import Embeddings
from forerun.drafting.base import DraftRequest, Source
from forerun.drafting.growth.chain import Chain
from forerun.drafting.resources import Resources
from forerun.models.drafters.decision import DecisionHead
from forerun.tree import Floats


class RootChain(Chain):
    """A chain that knows the target's last final state and the embedding of the root."""

    def __init__(self, resources: Resources, sources: list[Source], length: int) -> None:
        super().__init__(sources, length)
        self.needs_states = [resources.model.dimensions.final]
        self._embeddings: Embeddings = resources.embeddings()
        self._last_states: dict[DraftRequest, Floats] = {}

    def fixed_plan(self) -> None:
        """It needs the target's states on the host."""

    def observe_states(self, request: DraftRequest, position: int, states: Mapping[int, Floats]) -> None:
        self._last_states[request] = states[self.needs_states[0]][-1]

    def features(self, request: DraftRequest) -> Floats | None:
        """What the head reads, or None until the target has given a state for this request."""
        state = self._last_states.get(request)
        if state is None:
            return None
        return np.concatenate([state, self._embeddings.rows(request.tokens[-1:])[0]])

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._last_states.pop(request, None)


class PredictedChain(RootChain):
    learns = True

    def __init__(self, head: DecisionHead, resources: Resources, sources: list[Source], length: int) -> None:
        super().__init__(resources, sources, length)
        self._head = head.expect("adaeagle")

    def length_for(self, request: DraftRequest) -> int:
        features = self.features(request)
        wanted = 1 if features is None else np.nan_to_num(self._head(features[None])[0])
        return round(float(np.clip(wanted, 0, self._length)))
