"""Chooses among a few fixed trees, for a CUDA-graph step, which cannot look at a draft before verifying it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from math import prod

from forerun.drafting.base import Ranks
from forerun.drafting.growth.sequoia import MODEL_RANKS, best_tree

RANKS = len(MODEL_RANKS)
# The guesses and the depth of each tree. With its root, each fills a bucket of rows.
_SIZES = ((1, 1), (3, 2), (7, 3), (15, 4), (15, 6), (31, 8))
_PRIOR_TOKENS = 10  # the prior acceptance of each rank weighs as much as this many observed tokens
_FADING = 0.99  # the acceptance covers the last hundred or so tokens
_STEPS_PER_PROBE = 128  # this seldom, a neighbour of the best shape is timed again
# A timing moves an estimate part of the way on a logarithmic scale, and a hiccup counts as a factor of two at most.
_TIMING_STEP = 0.3
_MOST_CHANGE = 2


class Shape:
    """A tree of ranks, in order of depth. Node 0 is the root."""

    def __init__(self, paths: Iterable[Sequence[int]]) -> None:
        self.paths: list[Ranks] = sorted({(), *map(tuple, paths)}, key=lambda path: (len(path), path))
        self.parents = [self.paths.index(path[:-1]) if path else -1 for path in self.paths]
        self.depths = list(map(len, self.paths))
        self.depth = self.depths[-1]

    def __len__(self) -> int:
        return len(self.paths)

    def expected_tokens(self, acceptance: Sequence[float]) -> float:
        """`acceptance` is how often the guess of each rank is the target's token."""
        return sum(prod(acceptance[rank] for rank in path) for path in self.paths)


@cache
def _all_shapes() -> list[Shape]:
    """From plain decoding to the largest tree."""
    return [Shape(()), *(Shape(best_tree(MODEL_RANKS, nodes, depth)) for nodes, depth in _SIZES)]


class ShapeChooser:
    """Takes the shape with the most expected tokens a second, and climbs from plain decoding while that pays."""

    def __init__(self) -> None:
        self.shapes = _all_shapes()
        # These are fading counts of the accepted tokens by rank. The last is for tokens that no rank had.
        self._hits = [_PRIOR_TOKENS * chance for chance in (*MODEL_RANKS, 1 - sum(MODEL_RANKS))]
        self._seconds: dict[int, dict[Shape, float]] = {}  # for each size of batch
        self._steps = Counter[int]()  # likewise
        self._last_timed: Shape | None = None

    def choose(self, fitting: Sequence[Shape], batch: int) -> Shape:
        """`fitting` is the start of `shapes`: those that the requests have room for."""
        seconds = self._seconds.setdefault(batch, {})
        total_hits = sum(self._hits)
        acceptance = [hits / total_hits for hits in self._hits]
        rates = {
            index: shape.expected_tokens(acceptance) / seconds[shape]
            for index, shape in enumerate(fitting)
            if shape in seconds
        }
        best = max(rates, key=rates.__getitem__, default=-1)
        larger = min(best + 1, len(fitting) - 1)
        self._steps[batch] += 1
        probes, steps_since_probe = divmod(self._steps[batch], _STEPS_PER_PROBE)
        if larger not in rates:  # it has never been timed
            return fitting[larger]
        if steps_since_probe:
            return fitting[best]
        return fitting[larger if probes % 2 or best == 0 else best - 1]

    def observe(self, shape: Shape, batch: int, seconds: float | None, ranks: Iterable[int]) -> None:
        """`ranks` has the draft model's rank of each token that the step gave."""
        for rank in ranks:
            self._hits = [_FADING * hits for hits in self._hits]
            self._hits[min(rank, RANKS)] += 1
        if not seconds:
            return
        estimates = self._seconds[batch]
        ratio = seconds / estimates.setdefault(shape, seconds)
        change = min(_MOST_CHANGE, max(1 / _MOST_CHANGE, ratio)) ** _TIMING_STEP
        # While one shape keeps running, a change comes from the text's length or the load, which bear on all shapes.
        affected = list(estimates) if shape is self._last_timed else [shape]
        for each in affected:
            estimates[each] *= change
        self._last_timed = shape
