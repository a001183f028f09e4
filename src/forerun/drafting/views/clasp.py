"""CLaSp (Chen et al., 2025): a dynamic programme chooses the layers to skip, from the last token's hidden states."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from forerun.backends.base import Cache, View
from forerun.backends.native.views import Views
from forerun.drafting.base import DraftRequest, Step
from forerun.drafting.resources import Resources
from forerun.drafting.views.base import VOCABULARY, ViewSource, evenly_skipped
from forerun.errors import check_integer, check_number
from forerun.tree import Floats


class ClaspSkips(ViewSource):
    """The programme costs about one pass of the target, and runs every `interval` steps."""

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
        self._interval, self.cost_hint = check_integer("interval", interval, 1), self.views.cost_hint(self._first)
        self.needs_states = range(self.views.layers + 1)
        self._steps = Counter[DraftRequest]()
        self._due: dict[DraftRequest, tuple[int, Floats]] = {}  # a token's position, and its states
        self._chosen: dict[DraftRequest, View] = {}

    def view_for(self, request: DraftRequest) -> View:
        if due := self._due.pop(request, None):
            count = len(self._first.skipped) // 2
            with self.views.cache_of(request.tokens[: due[0]], count + 1, request.owner) as fork:
                if fork:
                    layers = best_layers_to_skip(self.views, fork, due[1], count)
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


def best_layers_to_skip(views: Views, fork: Cache, true_states: Floats, count: int) -> tuple[int, ...]:
    """For each number of layers skipped so far, keeps the state that points most nearly as the true one does."""
    best: list[tuple[Floats, tuple[int, ...]]] = [(true_states[0], ())]
    for layer, truth in enumerate(true_states[1:]):
        ran: Iterable[Floats] = (
            views.through_layer(fork, layer, np.array([state for state, _ in best[1:]])) if best[1:] else []
        )
        running = [(state, skipped) for state, (_, skipped) in zip(ran, best[1:], strict=True)]
        skipping = [(state, (*skipped, layer)) for state, skipped in best[:count]]
        offers = [[skip, *running[place : place + 1]] for place, skip in enumerate(skipping)]
        best = [(truth, ()), *(max(own, key=lambda x: float(x[0] @ truth / np.linalg.norm(x[0]))) for own in offers)]
    return best[-1][1]
