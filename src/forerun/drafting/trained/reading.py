"""What a trained drafter has of one request."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from forerun.backends.base import Cache
from forerun.tree import Branch, Floats


class Node(NamedTuple):
    place: int  # among the cache's pending ones
    state: Floats
    logits: Floats


@dataclass(eq=False)
class Reading:
    """The target's states wait here until the drafter is asked, which under `auto` may be never."""

    first: int  # the position of the first waiting state
    end: int  # and the one after the last
    waiting: list[Floats] = field(default_factory=list)
    cache: Cache | None = None
    carried: int = 0  # of the cache's pending nodes, the first so many are the text's, from the target's states
    length: int = 0  # of the text that the nodes hang from
    nodes: dict[Branch, Node] = field(default_factory=dict)

    def add(self, position: int, states: Floats, most: int) -> None:
        """Keeps at least the last `most`."""
        if position > self.end:
            self.first, self.end, self.waiting = position, position, []
        if len(fresh := states[self.end - position :]):  # a step that was abandoned comes again
            self.waiting.append(fresh)
            self.end += len(fresh)
        while self.waiting and self.end - self.first - len(self.waiting[0]) >= most:
            self.first += len(self.waiting.pop(0))

    def take(self, leaving: int) -> tuple[int, Floats]:
        """The waiting states but for the last `leaving`, and where they start."""
        states, first = np.concatenate(self.waiting), self.first
        self.first = self.end - leaving
        self.waiting = [states[len(states) - leaving :]] if leaving else []
        return first, states[: len(states) - leaving]
