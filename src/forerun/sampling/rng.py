"""Random choices that owe nothing to the target's keyed noise, and arithmetic on laws."""

import random

import numpy as np

from forerun.tree import Probs


class Rng:
    """Every choice is one of finitely many, so an audit can put in dice that try them all."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def flip(self, chance: float) -> bool:
        """A chance above 1 is certain."""
        return bool(self._random.random() < chance)

    def pick(self, weights: Probs) -> int:
        """An index in proportion to `weights`, which need not sum to 1."""
        totals = np.cumsum(weights, dtype=np.float64)
        point = min(self._random.random() * totals[-1], np.nextafter(totals[-1], 0))
        return int(np.searchsorted(totals, point, side="right"))
