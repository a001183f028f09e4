"""Bayesian optimisation over sets of sublayers to skip."""

import random
from collections.abc import Sequence

import numpy as np

Skips = frozenset[int]

_NOISE = 0.05  # of a score, as a share of the scores' variance
_OPTIMISM = 2.5  # standard deviations above the mean, in the upper confidence bound
_CANDIDATES = 256
_RANDOM_EVERY = 4  # candidates; the others are neighbours of the best set


class SkipSearch:
    """Keeps to sets of `count` sublayers, or if that is None, of any size."""

    def __init__(self, skippable: Sequence[int], count: int | None) -> None:
        self._skippable = list(skippable)
        self._count = count
        self._rng = random.Random(0)
        self.scores: dict[Skips, float] = {}

    @property
    def best(self) -> Skips:
        return max(self.scores, key=self.scores.__getitem__)

    def at_random(self) -> Skips:
        count = self._rng.randint(0, len(self._skippable) // 2) if self._count is None else self._count
        return frozenset(self._rng.sample(self._skippable, count))

    def most_promising(self) -> Skips:
        """By the upper confidence bound of a Gaussian process, among random sets and neighbours of the best."""
        best = self.best
        offered = (self._near(best) if index % _RANDOM_EVERY else self.at_random() for index in range(_CANDIDATES))
        candidates = [skips for skips in offered if skips not in self.scores]
        if not candidates:
            return best
        tried = self._signs(list(self.scores))
        scores = np.array(list(self.scores.values()))
        size = len(self._skippable)
        # The kernel falls exponentially with the number of sublayers in which two sets differ.
        tried_kernel = np.exp((tried @ tried.T - size) / size)
        cross_kernel = np.exp((self._signs(candidates) @ tried.T - size) / size)  # [candidates, tried]
        weights = np.linalg.solve(tried_kernel + _NOISE * np.eye(len(tried)), cross_kernel.T).T
        means = weights @ (scores - scores.mean())
        deviations = np.sqrt(np.maximum(0, 1 - (weights * cross_kernel).sum(axis=1)))
        return candidates[int(np.argmax(means + _OPTIMISM * scores.std() * deviations))]

    def _near(self, skips: Skips) -> Skips:
        """Drops up to two sublayers from the set, and adds up to two."""
        inside = sorted(skips)
        outside = [sublayer for sublayer in self._skippable if sublayer not in skips]
        swaps = self._rng.randint(1, 2)
        if self._count is None:
            drop_count = min(self._rng.randint(0, 2), len(inside))
            add_count = min(self._rng.randint(0, 2), len(outside))
        else:
            drop_count = add_count = min(swaps, len(inside), len(outside))
        dropped = self._rng.sample(inside, drop_count)
        added = self._rng.sample(outside, add_count)
        return skips.difference(dropped).union(added)

    def _signs(self, sets: Sequence[Skips]) -> "np.ndarray[tuple[int, int], np.dtype[np.float64]]":
        """[sets, sublayers]: 1 where a sublayer is skipped, and -1 where it runs."""
        return np.array([[1.0 if each in skips else -1.0 for each in self._skippable] for skips in sets])
