"""Keeps the target's hidden states and likeliest tokens as it answers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from forerun import _core
from forerun.drafting.base import Drafter, DraftRequest, Step
from forerun.drafting.trained.state_buffer import StateBuffer
from forerun.models.bfloat16 import narrowed
from forerun.training.examples import Example
from forerun.tree import DraftTree, Drawn, Floats

# The rest of a distribution is learned as one lump. It is seldom more than a few hundredths.
TOP_TOKENS = 32


@dataclass
class _Notes:
    states: StateBuffer | None = None
    distributions: list[tuple[list[int], list[float]]] = field(default_factory=list)  # tokens, and their probs
    end: int = 0  # the position after the last distribution's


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
        self.parts = (drafter,)
        self.needs_states = taps
        self._drafter = drafter
        self._window = window
        self._longest = longest
        self._keep = keep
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
        if len(notes.distributions) < self._longest:
            notes.states = notes.states or StateBuffer(position, position)
            rows = np.concatenate([states[tap] for tap in self.needs_states], axis=1)
            notes.states.add(position, rows, self._window + self._longest + len(rows))

    def observe(self, step: Step) -> None:
        super().observe(step)
        for outcome in step.outcomes:
            notes = self._notes.setdefault(outcome.subject, _Notes())
            follows_on = not notes.distributions or notes.end == outcome.length - 1
            if outcome.said and follows_on and len(notes.distributions) < self._longest:
                notes.distributions += [_core.likeliest(outcome.logits[node], TOP_TOKENS) for node in outcome.visited]
                notes.end = len(outcome.subject.tokens) - 1

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        notes = self._notes.pop(request, None)
        if notes is None or len(notes.distributions) < 2:  # the first token of an answer is never drafted
            return
        first = max(0, notes.end - len(notes.distributions) - self._window)
        states = np.zeros((notes.end - first, 0), np.float32)
        if notes.states:
            start, states = notes.states.take(leaving=0)
            first = max(first, start)
            states = states[first - start : notes.end - start]
        has_every_state = len(states) == notes.end - first
        if not has_every_state or len(states) < len(notes.distributions):
            return
        top_tokens = np.zeros((len(notes.distributions), TOP_TOKENS), np.int32)
        top_probs = np.zeros(top_tokens.shape, np.float32)
        for row, (tokens, probs) in enumerate(notes.distributions):
            top_tokens[row, : len(tokens)] = tokens
            top_probs[row, : len(probs)] = probs
        text = np.array(request.tokens[first : notes.end + 1], np.int32)
        self._keep(request, Example(text, narrowed(states), top_tokens, top_probs))
