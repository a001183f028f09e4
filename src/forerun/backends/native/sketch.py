"""A view of a model, and what one has drafted on a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from forerun.backends.base import Cache, Rows
from forerun.backends.branches import Branches
from forerun.tree import Floats


@dataclass(frozen=True)
class View:
    """A cheaper pass over the target's own cache. The defaults save nothing."""

    skipped: frozenset[int] = frozenset()  # layer n's attention is 2n, and its MLP 2n + 1
    exit: int = 0  # after this many layers
    window: int = 0  # attention sees the first page, and the last ones that hold this many tokens
    coarse_weights: bool = False  # a copy in 4 bits
    coarse_cache: bool = False  # likewise, of all but the last pages

    def sublayers(self, layers: int) -> list[int]:
        return [each for each in range(2 * (self.exit or layers)) if each not in self.skipped]

    @property
    def starts_exactly(self) -> bool:
        """It computes the first layers just as the target does."""
        return self.exit > 0 and self == View(exit=self.exit)


@dataclass(eq=False)
class Sketch(Branches):
    """Its cache shares the real one's tokens and pages. Its nodes lie where the target's next pass will write."""

    view: View = field(default_factory=View)
    states: list[Floats] = field(default_factory=list)  # of each pass, up to the exit, if the view starts exactly

    @classmethod
    def over(cls, cache: Cache, view: View) -> "Sketch":
        return cls(Cache(cache.tokens, pages=cache.pages), len(cache.tokens), view=view)

    def is_of(self, view: View, length: int, tokens: Sequence[int], parents: Sequence[int]) -> bool:
        pending = self.cache.pending_tokens, self.cache.pending_parents
        return (self.view, self.length) == (view, length) and pending == (list(tokens), list(parents))

    def head_start(self, item: Rows) -> Floats | None:
        """The states of the item's first rows, [layers, rows, width], if those are this sketch's first nodes."""
        if not self.states or item.cache.pending_tokens or self.length != len(item.cache.tokens):
            return None
        own = zip(self.cache.pending_tokens, self.cache.pending_parents, strict=True)
        same = [node == row for node, row in zip(own, zip(item.tokens, item.parents, strict=True), strict=False)]
        return np.concatenate(self.states, axis=1)[:, : [*same, False].index(False)]
