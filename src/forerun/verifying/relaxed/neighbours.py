"""LANTERN (Jang et al., 2024) and LANTERN++ (Park et al., 2025): a guess borrows its neighbours' probability."""

from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from forerun import _core
from forerun.backends.base import Embeddings
from forerun.errors import check_integer, check_number
from forerun.sampling.distributions import residual
from forerun.sampling.rng import Rng
from forerun.tree import Probs
from forerun.verifying.relaxed.base import Relaxed

_CACHED_TOKENS = 4096  # 16 MB of neighbours at the default count


class Neighbours(Relaxed):
    """It takes from the nearest embeddings first, while the total stays within `bound`.

    That total is the total variation between the target's distribution and the one that the guess is tested against.
    With `factor`, the guess may grow to that many times its own probability instead.
    """

    def __init__(self, embeddings: Embeddings, count: int = 1000, bound: float = 0.2, factor: float = 0) -> None:
        count = check_integer("count", count, 1, 10_000)
        self._bound = check_number("bound", bound, 0, 1)
        self._factor = check_number("factor", factor, 1, 1e6) if factor else 0
        self._nearest = lru_cache(_CACHED_TOKENS)(partial(_find_nearest, embeddings, count))

    def judge(self, token: int, target_probs: Probs, draft_probs: Probs, rng: Rng) -> Probs | None:
        if target_probs[token] >= draft_probs[token]:
            return None
        pooled = self._pooled(token, target_probs)
        return None if rng.flip(pooled[token] / draft_probs[token]) else residual(pooled, draft_probs)

    def will_do(self, token: int, target_probs: Probs) -> bool:
        best = target_probs.max()
        may_reach = target_probs[token] + self._allowance(token, target_probs) >= best
        return bool(may_reach and self._pooled(token, target_probs)[token] >= best)

    def _allowance(self, token: int, target_probs: Probs) -> float:
        return float((self._factor - 1) * target_probs[token]) if self._factor else self._bound

    def _pooled(self, token: int, target_probs: Probs) -> Probs:
        """A copy of `target_probs` in which the token has taken its neighbours' probability."""
        nearest = self._nearest(token)
        pooled = target_probs.copy()
        lenders = nearest[np.cumsum(target_probs[nearest]) <= self._allowance(token, target_probs)]
        pooled[token] += pooled[lenders].sum()
        pooled[lenders] = 0
        return pooled


def _find_nearest(embeddings: Embeddings, count: int, token: int) -> NDArray[np.int32]:
    # This is minus the squared distance, but for a constant.
    nearness = 2 * embeddings.products([token])[0] - embeddings.lengths**2
    nearness[token] = -np.inf
    return np.array(_core.top_k(nearness, count), np.int32)
