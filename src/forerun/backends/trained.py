"""Runs a trained drafter's network over paged caches of its own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from forerun import _core
from forerun.backends.base import PREFILL_ROWS, Cache, CostHint, Rows
from forerun.backends.pages import PagedCaches
from forerun.models.config import Config
from forerun.models.drafters.base import Arithmetic, Array, Memory, Network
from forerun.models.drafters.drafter import TrainedDrafter
from forerun.tree import Floats


class Job(NamedTuple):
    """What the network does in one call. Equal jobs run the same operations."""

    depth: int | None  # None only stores keys and values

    def run(self, network: Network, a: Arithmetic, memory: Memory, state: Array, tokens: Any, kept: Any) -> list[Array]:
        """A root starts from the target's states, as does any row after an early exit. The others take their parents'.

        `kept` indexes the rows that are outputs, unless they all are.
        """
        if state is not None and (not self.depth or network.exits_early):
            state = network.fuse(a, state)
        if self.depth is None:
            network.remember(a, memory, state, tokens)
            return []
        state = network.step(a, memory, state, tokens, self.depth)
        state = state if kept is None else state[kept]
        return [state, a.linear(network.read_out(a, state, self.depth), network.head(self.depth))]


class TrainedBackend(PagedCaches, ABC):
    """A cache's tokens only name its slots, so that requests can share them. Room must be reserved for every call."""

    def __init__(self, drafter: TrainedDrafter, pages: int, idle_pages: int) -> None:
        super().__init__(pages, _core.PAGE_SLOTS, idle_pages)
        self.drafter, self.network = drafter, drafter.network

    @abstractmethod
    def load(self) -> None:
        """Once the target has loaded, since it may borrow the target's head."""

    def remember(self, cache: Cache, tokens: list[int], states: Floats) -> None:
        """Commits a run of positions from the target's states."""
        # In pieces, since a call holds every intermediate value of its rows at once.
        for first in range(0, len(tokens), PREFILL_ROWS):
            own = tokens[first : first + PREFILL_ROWS]
            self.has_room(cache, len(own))  # each commit gives back the pages that it has not filled
            rows = Rows(cache, own, range(-1, len(own) - 1), 0)
            self._run(Job(None), [rows], states[first : first + PREFILL_ROWS])
            self.note_pending(rows)
            self.commit(cache, own)

    def step(self, work: Sequence[Rows], inputs: Floats | None, depth: int) -> tuple[Floats, Floats]:
        """The state of each row that is an output, and its logits over the drafter's vocabulary."""
        states, logits = self._run(Job(depth if self.network.differs_by_depth else min(depth, 1)), work, inputs)
        for item in work:
            self.note_pending(item)
        return states, logits

    @abstractmethod
    def _run(self, job: Job, work: Sequence[Rows], inputs: Floats | None) -> list[Floats]: ...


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


def tokens_of(work: Sequence[Rows]) -> list[int]:
    return [token for item in work for token in item.tokens]
