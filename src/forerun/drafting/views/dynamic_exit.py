"""DEL (Zarch et al., 2025): chooses the exit layer and when to stop, from what every layer would have guessed."""

from collections.abc import Sequence

import numpy as np

from forerun import _core
from forerun.backends.base import View
from forerun.drafting.base import DraftQuery, DraftRequest, Guesses, Outcome, Step
from forerun.drafting.resources import Resources
from forerun.drafting.views.base import VOCABULARY, ViewSource
from forerun.errors import UnavailableError, check_number

_LENGTHS = np.arange(18)


class DynamicExit(ViewSource):
    """The exit is the layer with the most expected tokens for each layer run. If that is with no draft, there is none.

    A draft ends at a token whose confidence is nearer that of the layer's wrong guesses than of its right ones.
    """

    name = "exit-view"

    def __init__(
        self, resources: Resources, fading: float = 0.95, vocabulary: int = VOCABULARY, sample: bool = False
    ) -> None:
        super().__init__(resources, vocabulary, sample)
        self._fading, self.needs_states = check_number("fading", fading, 0, 1), range(1, self.views.layers)
        if not self.needs_states:
            raise UnavailableError("a model of one layer has no early exit: choose another recipe")
        self._records: dict[DraftRequest, _Record] = {}

    def view_for(self, request: DraftRequest) -> View:
        return View(exit=self._record(request).exit)

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        wanted = list(map(self._goes_on, queries))
        answers = iter(super().guess([query for query, goes_on in zip(queries, wanted, strict=True) if goes_on], count))
        return [next(answers) if goes_on else Guesses() for goes_on in wanted]

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            self._learn(outcome)

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._records.pop(request, None)

    def _record(self, request: DraftRequest) -> "_Record":
        return self._records.get(request) or self._records.setdefault(request, _Record(self.views.layers))

    def _goes_on(self, query: DraftQuery) -> bool:
        record = self._record(query.request)
        before = self.logits_at(DraftQuery(query.request, query.branch[:-1])) if query.branch else None
        return record.pays and (before is None or max(_core.likeliest(before, 1)[1], default=0) >= record.threshold)

    def _learn(self, outcome: Outcome) -> None:
        record, nodes = self._record(outcome.subject), outcome.visited
        states = np.concatenate([outcome.tree.states[layer][nodes] for layer in self.needs_states])
        record.sums *= self._fading
        truths = outcome.logits[nodes].argmax(axis=1)
        for row, logits in enumerate(self.views.read_out(states, self.shortlists.of(outcome.subject))):
            for token, confidence in zip(*_core.likeliest(logits, 1), strict=True):
                record.sums[row // len(nodes), int(token == truths[row % len(nodes)])] += 1, confidence
        record.choose()


class _Record:
    def __init__(self, layers: int) -> None:
        self.sums = np.zeros((layers - 1, 2, 2))  # [exit, wrong or right, count or confidence]
        self.exit, self.threshold, self.pays = 1, 0.0, False

    def choose(self) -> None:
        counts, exits = self.sums[:, :, 0], np.arange(1, len(self.sums) + 1)
        rates = counts[:, 1] / np.maximum(counts.sum(axis=1), 1e-9)
        tokens_per_layer = np.cumsum(rates[:, None] ** _LENGTHS, axis=1) / (exits[:, None] * _LENGTHS + len(exits) + 1)
        best, length = np.unravel_index(tokens_per_layer.argmax(), tokens_per_layer.shape)
        self.exit, self.pays = int(exits[best]), bool(length)
        self.threshold = float((self.sums[best, :, 1] / counts[best]).mean()) if counts[best].all() else 0
