"""DEL (Zarch et al., 2025): chooses the exit layer and when to stop, from what every layer would have guessed."""

from collections.abc import Sequence

import numpy as np

from forerun import _core
from forerun.backends.base import View
from forerun.drafting.base import DraftQuery, DraftRequest, Guesses, Outcome, Step
from forerun.drafting.resources import Resources
from forerun.drafting.views.base import VOCABULARY, ViewSource
from forerun.errors import UnavailableError, check_number

_LENGTHS = np.arange(18)  # the draft lengths that are compared
_WRONG, _RIGHT = 0, 1


class DynamicExit(ViewSource):
    """The exit is the layer with the most expected tokens for each layer run. If that is with no draft, there is none.

    A draft ends at a token whose confidence is nearer that of the layer's wrong guesses than of its right ones.
    """

    name = "exit-view"

    def __init__(
        self, resources: Resources, fading: float = 0.95, vocabulary: int = VOCABULARY, sample: bool = False
    ) -> None:
        super().__init__(resources, vocabulary, sample)
        self._fading = check_number("fading", fading, 0, 1)
        self.needs_states = range(1, self.views.layers)
        if not self.needs_states:
            raise UnavailableError("a model of one layer has no early exit: choose another recipe")
        self._stats: dict[DraftRequest, _ExitStats] = {}

    def view_for(self, request: DraftRequest) -> View:
        return View(exit=self._stats_of(request).exit)

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        wanted = list(map(self._should_extend, queries))
        answers = iter(super().guess([query for query, extends in zip(queries, wanted, strict=True) if extends], count))
        return [next(answers) if extends else Guesses() for extends in wanted]

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            self._learn(outcome)

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._stats.pop(request, None)

    def _stats_of(self, request: DraftRequest) -> "_ExitStats":
        if request not in self._stats:
            self._stats[request] = _ExitStats(self.views.layers)
        return self._stats[request]

    def _should_extend(self, query: DraftQuery) -> bool:
        stats = self._stats_of(query.request)
        parent_logits = self.logits_at(DraftQuery(query.request, query.branch[:-1])) if query.branch else None
        if not stats.pays or parent_logits is None:
            return stats.pays
        _, top_probs = _core.likeliest(parent_logits, 1)
        return max(top_probs, default=0) >= stats.threshold

    def _learn(self, outcome: Outcome) -> None:
        """Scores what each exit would have guessed along the accepted path."""
        stats = self._stats_of(outcome.subject)
        nodes = outcome.visited
        states = np.concatenate([outcome.tree.states[layer][nodes] for layer in self.needs_states])
        stats.sums *= self._fading
        target_tokens = outcome.logits[nodes].argmax(axis=1)
        for row, logits in enumerate(self.views.read_out(states, self.shortlists.of(outcome.subject))):
            exit_index, position = divmod(row, len(nodes))
            for token, confidence in zip(*_core.likeliest(logits, 1), strict=True):
                verdict = _RIGHT if token == target_tokens[position] else _WRONG
                stats.sums[exit_index, verdict] += 1, confidence
        stats.choose()


class _ExitStats:
    def __init__(self, layers: int) -> None:
        self.sums = np.zeros((layers - 1, 2, 2))  # [exit, wrong or right, count or confidence]
        self.exit = 1
        self.threshold = 0.0
        self.pays = False

    def choose(self) -> None:
        """Sets `exit`, `pays` and `threshold` from the sums."""
        counts = self.sums[:, :, 0]
        confidences = self.sums[:, :, 1]
        exits = np.arange(1, len(self.sums) + 1)
        acceptance = counts[:, _RIGHT] / np.maximum(counts.sum(axis=1), 1e-9)
        expected_tokens = np.cumsum(acceptance[:, None] ** _LENGTHS, axis=1)  # [exit, length]
        layers_run = exits[:, None] * _LENGTHS + len(exits) + 1  # for the draft, and then for the target's pass
        tokens_per_layer = expected_tokens / layers_run
        best, length = np.unravel_index(tokens_per_layer.argmax(), tokens_per_layer.shape)
        self.exit = int(exits[best])
        self.pays = bool(length > 0)
        # Midway between the mean confidence of the wrong guesses and that of the right ones.
        self.threshold = float((confidences[best] / counts[best]).mean()) if counts[best].all() else 0
