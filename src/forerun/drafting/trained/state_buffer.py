"""The target's hidden states at a run of positions."""

from dataclasses import dataclass, field

import numpy as np

from forerun.tree import Floats


@dataclass(eq=False)
class StateBuffer:
    """States wait here until they are wanted, which under `auto` may be never."""

    first: int  # the position of the first state
    end: int  # and the one after the last
    chunks: list[Floats] = field(default_factory=list)

    @property
    def count(self) -> int:
        return self.end - self.first

    def add(self, position: int, states: Floats, most: int) -> None:
        """Keeps at least the last `most`. After a gap it starts again, and states that come twice count once."""
        if position > self.end:
            self.end = position
            self.clear()
        fresh = states[self.end - position :]
        if len(fresh):
            self.chunks.append(fresh)
            self.end += len(fresh)
        while self.chunks and self.count - len(self.chunks[0]) >= most:
            self.first += len(self.chunks.pop(0))

    def take(self, leaving: int) -> tuple[int, Floats]:
        """Removes all but the last `leaving`. Returns the position of the first, and the states."""
        first = self.first
        states = np.concatenate(self.chunks)
        taken = len(states) - leaving
        self.first = self.end - leaving
        self.chunks = [states[taken:]] if leaving else []
        return first, states[:taken]

    def repeat_first(self) -> None:
        """Has the first state stand in for the one before it too."""
        self.chunks.insert(0, self.chunks[0][:1])
        self.first -= 1

    def clear(self) -> None:
        self.first, self.chunks = self.end, []
