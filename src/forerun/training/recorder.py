"""Keeps the target's states and laws as it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from forerun import _core
from forerun.drafting.base import Drafter, DraftRequest, Step
from forerun.drafting.trained.state_buffer import StateBuffer
from forerun.models.bfloat16 import narrowed
from forerun.training.examples import Example
from forerun.tree import DraftTree, Drawn, Floats

# The rest of a law is learned as one lump. It is seldom more than a few hundredths.
TOP_TOKENS = 32


@dataclass
class _Notes:
    reading: StateBuffer | None = None
    top_probs: list[tuple[list[int], list[float]]] = field(default_factory=list)
    end: int = 0  # the position after the last law's


class Recorder(Drafter):
    """Around any drafter. An example has up to `longest` tokens of an answer, and `window` before them."""

    def __init__(
        self,
        drafter: Drafter,
        taps: Sequence[int],
        window: int,
        longest: int,
        keep: Callable[[DraftRequest, Example], None],
    ) -> None:
        self.parts, self._drafter, self.needs_states = (drafter,), drafter, taps
        self._window, self._longest, self._keep = window, longest, keep
        self._notes: dict[DraftRequest, _Notes] = {}

    @property
    def drawn(self) -> Drawn:
        return self._drafter.drawn

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        return self._drafter.propose(requests)

    def share_pass(self, rows: int) -> None:
        self._drafter.share_pass(rows)

    def keep_to_chains(self) -> None:
        self._drafter.keep_to_chains()

    def explain(self) -> list[str]:
        return self._drafter.explain()

    def observe_states(self, request: DraftRequest, position: int, states: Mapping[int, Floats]) -> None:
        notes = self._notes.setdefault(request, _Notes())
        if len(notes.top_probs) < self._longest:
            notes.reading = notes.reading or StateBuffer(position, position)
            rows = np.concatenate([states[tap] for tap in self.needs_states], axis=1)
            notes.reading.add(position, rows, self._window + self._longest + len(rows))

    def observe(self, step: Step) -> None:
        super().observe(step)
        for outcome in step.outcomes:
            notes = self._notes.setdefault(outcome.subject, _Notes())
            follows_on = not notes.top_probs or notes.end == outcome.length - 1
            if outcome.said and follows_on and len(notes.top_probs) < self._longest:
                notes.top_probs += [_core.likeliest(outcome.logits[node], TOP_TOKENS) for node in outcome.visited]
                notes.end = len(outcome.subject.tokens) - 1

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        if (notes := self._notes.pop(request, None)) is None or len(notes.top_probs) < 2:
            return
        first, end = max(0, notes.end - len(notes.top_probs) - self._window), notes.end
        states = np.zeros((end - first, 0), np.float32)
        if notes.reading:
            start, states = notes.reading.take(leaving=0)
            first = max(first, start)
            states = states[first - start : end - start]
        if len(states) == end - first >= len(notes.top_probs):
            shape = len(notes.top_probs), TOP_TOKENS
            tokens, probs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
            for row, (own, chances) in enumerate(notes.top_probs):
                tokens[row, : len(own)], probs[row, : len(own)] = own, chances
            text = np.array(request.tokens[first : end + 1], np.int32)
            self._keep(request, Example(text, narrowed(states), tokens, probs))
