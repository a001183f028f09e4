"""CLaSp (Chen et al., 2025): dynamic programming chooses the layers to skip, from the last token's hidden states."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from forerun.backends.base import Cache, View
from forerun.backends.native.views import Views
from forerun.drafting.base import DraftRequest, Step
from forerun.drafting.resources import Resources
from forerun.drafting.views.base import VOCABULARY, ViewSource, evenly_skipped
from forerun.errors import check_integer, check_number
from forerun.tree import Floats


class ClaspSkips(ViewSource):
    """Choosing the layers costs about one pass of the target, and runs every `interval` steps."""

    def __init__(
        self,
        resources: Resources,
        skip: float = 0.5,
        interval: int = 1,
        vocabulary: int = VOCABULARY,
        sample: bool = False,
    ) -> None:
        super().__init__(resources, vocabulary, sample)
        self._first = View(evenly_skipped(self.views.layers, check_number("skip", skip, 0, 1)))
        self._interval = check_integer("interval", interval, 1)
        self.cost_hint = self.views.cost_hint(self._first)
        self.needs_states = range(self.views.layers + 1)
        self._steps = Counter[DraftRequest]()
        self._due: dict[DraftRequest, tuple[int, Floats]] = {}  # a token's position, and its states
        self._chosen: dict[DraftRequest, View] = {}

    def view_for(self, request: DraftRequest) -> View:
        if request in self._due:
            position, states = self._due.pop(request)
            count = len(self._first.skipped) // 2  # a layer is two sublayers
            with self.views.cache_of(request.tokens[:position], count + 1, request.owner) as fork:
                if fork:
                    layers = best_layers_to_skip(self.views, fork, states, count)
                    self._chosen[request] = View(frozenset(2 * layer + half for layer in layers for half in (0, 1)))
        return self._chosen.get(request, self._first)

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            if self._steps[outcome.subject] % self._interval == 0:
                path = outcome.visited
                states = np.array([outcome.tree.states[layer][path[-1]] for layer in self.needs_states])
                self._due[outcome.subject] = outcome.length + len(path) - 2, states
            self._steps[outcome.subject] += 1

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        for table in (self._steps, self._due, self._chosen):
            table.pop(request, None)


class _Candidate(NamedTuple):
    state: Floats  # the hidden state after the layers so far
    skipped: tuple[int, ...]


def best_layers_to_skip(views: Views, fork: Cache, true_states: Floats, count: int) -> tuple[int, ...]:
    """Goes through the layers. `best[n]` is the way to skip n of them whose state is nearest to the true one."""
    best = [_Candidate(true_states[0], ())]
    for layer, true_state in enumerate(true_states[1:]):
        with_skips = best[1:]
        outputs: Iterable[Floats] = []
        if with_skips:
            outputs = views.through_layer(fork, layer, np.array([candidate.state for candidate in with_skips]))
        # Entry n of either list has skipped n + 1 layers.
        running = [_Candidate(state, before.skipped) for state, before in zip(outputs, with_skips, strict=True)]
        skipping = [_Candidate(before.state, (*before.skipped, layer)) for before in best[:count]]
        best = [_Candidate(true_state, ())]
        for index, candidate in enumerate(skipping):
            best.append(_nearest([candidate, *running[index : index + 1]], true_state))
    return best[-1].skipped


def _nearest(candidates: Iterable[_Candidate], true_state: Floats) -> _Candidate:
    """By cosine similarity."""
    return max(candidates, key=lambda each: float(each.state @ true_state / np.linalg.norm(each.state)))
