"""Runs a trained drafter's network over paged caches of its own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from forerun import _core
from forerun.backends.base import Cache, CostHint, Rows, output_rows
from forerun.backends.pages import PagedCaches
from forerun.models.config import Config
from forerun.models.drafters.base import Arithmetic, Array, Memory
from forerun.models.drafters.drafter import TrainedDrafter
from forerun.tree import Floats


class TrainedBackend(PagedCaches, ABC):
    """A cache's tokens only name its slots, so that requests can share them. Room must be reserved for every call."""

    _arithmetic: Arithmetic

    def __init__(self, drafter: TrainedDrafter, pages: int, idle_pages: int) -> None:
        super().__init__(pages, _core.PAGE_SLOTS, idle_pages)
        self.drafter, self.network = drafter, drafter.network

    @abstractmethod
    def load(self) -> None:
        """Once the target has loaded, since it may borrow the target's head."""

    def remember(self, caches: Sequence[Cache], tokens: Sequence[list[int]], states: Floats) -> None:
        """Commits a run of positions to each cache. `states` has the target's for all of them."""
        work = [Rows(cache, own, range(-1, len(own) - 1), 0) for cache, own in zip(caches, tokens, strict=True)]
        a, network = self._arithmetic, self.network
        network.remember(a, self._memory(work), network.fuse(a, self._to_device(states)), _tokens_of(work))
        for item in work:
            self.note_pending(item)
            self.commit(item.cache, item.tokens)

    def step(self, work: Sequence[Rows], inputs: Floats | None, depth: int) -> tuple[Floats, Floats]:
        """The state of each row that is an output, and its logits over the drafter's vocabulary.

        A root starts from the target's states, as does any row after an early exit. The others take their parents'.
        """
        a, network = self._arithmetic, self.network
        state = None if inputs is None else self._to_device(inputs)
        if state is not None and (depth == 0 or network.exits_early):
            state = network.fuse(a, state)
        state = network.step(a, self._memory(work), state, _tokens_of(work), depth)
        if any(item.outputs < len(item.tokens) for item in work):
            state = state[output_rows(work)]
        logits = a.linear(network.read_out(a, state, depth), network.head(depth))
        for item in work:
            self.note_pending(item)
        return self._to_host(state), self._to_host(logits)

    @abstractmethod
    def _memory(self, work: Sequence[Rows]) -> Memory: ...

    def _to_device(self, rows: Floats) -> Array:
        return rows

    def _to_host(self, rows: Array) -> Floats:
        return np.asarray(rows)


class TrainedPlan(NamedTuple):
    """What must be known before the memory for its pages is allotted."""

    page_bytes: int
    cost_hint: CostHint
    start: Callable[[int, int], TrainedBackend]  # takes the pages, and how many of them may stay idle


def window_of(config: Config, layer: int, window: int) -> int:
    return min(config.attention[layer].window or window, window)


def weights_in_a_step(drafter: TrainedDrafter) -> int:
    network = drafter.network
    own = sum(map(math.prod, network.shapes.values())) // (network.depth if network.differs_by_depth else 1)
    return own + len(drafter.vocabulary) * network.width


def _tokens_of(work: Sequence[Rows]) -> list[int]:
    return [token for item in work for token in item.tokens]
