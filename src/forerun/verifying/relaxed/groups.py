"""Rules that test a group of tokens in place of the guess."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from forerun import _core
from forerun.backends.base import Embeddings
from forerun.errors import check_integer, check_number
from forerun.sampling.distributions import residual
from forerun.sampling.rng import Rng
from forerun.tree import Probs
from forerun.verifying.relaxed.base import Relaxed

_DEEPEST_RANK = 2000  # a guess that ranks lower is tested alone, since ranking that far is slow
_ROWS_AT_ONCE = 64  # bounds the memory of the products with the whole vocabulary
_LEAST_NORM = 1e-20  # an unused token's embedding may be zero
_FAINTEST = 1e-4  # of a group's probability; a lighter member is not worth a search of the embeddings
_MOST_TRIES = 64  # thinning could go on for long where the two distributions nearly agree


class Grouped(Relaxed):
    """Grouped speculative decoding (So et al., 2025): the group is the guess's neighbours in the target's ranking.

    A member's probability must be within `gap` of the guess's, and its embedding's cosine at least `likeness`.
    """

    def __init__(self, embeddings: Embeddings, size: int = 14, gap: float = 0.15, likeness: float = 0.4) -> None:
        self._embeddings = embeddings
        self._size = check_integer("size", size, 1, 256)
        self._gap = check_number("gap", gap, 0, 1)
        self._likeness = check_number("likeness", likeness, -1, 1)

    def judge(self, token: int, target_probs: Probs, draft_probs: Probs, rng: Rng) -> Probs | None:
        group = self._group(token, target_probs)
        accepted = rng.flip(target_probs[group].sum() / draft_probs[group].sum())
        return None if accepted else residual(target_probs, draft_probs)

    def will_do(self, token: int, target_probs: Probs) -> bool:
        return bool(target_probs[self._group(token, target_probs)].sum() >= target_probs.max())

    def _group(self, token: int, target_probs: Probs) -> list[int]:
        keys = target_probs.astype(np.float32)
        rank = int(np.count_nonzero(keys[:token] >= keys[token]) + np.count_nonzero(keys[token:] > keys[token]))
        if rank > _DEEPEST_RANK:
            return [token]
        ranking = _core.top_k(keys, rank + self._size // 2 + 1)
        near = [other for other in ranking[-self._size :] if other != token]
        near = [other for other in near if abs(target_probs[other] - target_probs[token]) < self._gap]
        vectors = self._embeddings.rows([token, *near])
        vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _LEAST_NORM)
        cosines = vectors[1:] @ vectors[0]
        alike = [other for other, cosine in zip(near, cosines, strict=True) if cosine >= self._likeness]
        return [token, *alike]


class CoarseGrained(Relaxed):
    """Principled coarse-graining (Yanuka et al., 2025): rejection sampling of a group, for which the guess stands.

    Each token heads a group of those whose embedding's cosine with its own is above `likeness`. A token's probability
    is shared equally among the groups that hold it.
    """

    def __init__(self, embeddings: Embeddings, likeness: float = 0.4) -> None:
        self._embeddings = embeddings
        self._likeness = check_number("likeness", likeness, 0, 1)
        self._groups: dict[int, NDArray[np.int32]] = {}

    def judge(self, token: int, target_probs: Probs, draft_probs: Probs, rng: Rng) -> Probs | None:
        wanted, offered = self._shares(token, target_probs, draft_probs, rng)
        if rng.flip(wanted.sum() / offered):
            return None
        for _ in range(_MOST_TRIES):  # a group from what the target has left, by thinning
            wanted, offered = self._shares(rng.pick(target_probs), target_probs, draft_probs, rng)
            if rng.flip(1 - offered / wanted.sum()):
                return wanted / float(wanted.sum())
        return residual(target_probs, draft_probs)

    def will_do(self, token: int, target_probs: Probs) -> bool:
        vectors = self._embeddings.rows([token, int(target_probs.argmax())])
        return bool(vectors[0] @ vectors[1] > self._likeness * np.linalg.norm(vectors, axis=1).prod())

    def _shares(self, token: int, target_probs: Probs, draft_probs: Probs, rng: Rng) -> tuple[Probs, float]:
        """For a random group that holds `token`: each member's share of target_probs, and the drafter's total."""
        (heads,) = self._groups_of([token])  # likeness is mutual, so its own group lists those that hold it
        head = int(heads[rng.pick(np.ones(len(heads)))])
        (members,) = self._groups_of([head])
        weights = target_probs[members] + draft_probs[members]
        members = members[(weights >= _FAINTEST * weights.sum()) | (members == token)]
        counts = np.array([len(group) for group in self._groups_of(members.tolist())])
        wanted = np.zeros(len(target_probs))
        wanted[members] = target_probs[members] / counts
        return wanted, float((draft_probs[members] / counts).sum())

    def _groups_of(self, tokens: list[int]) -> Iterable[NDArray[np.int32]]:
        new = [token for token in tokens if token not in self._groups]
        lengths = self._embeddings.lengths
        for first in range(0, len(new), _ROWS_AT_ONCE):
            some = new[first : first + _ROWS_AT_ONCE]
            for token, products in zip(some, self._embeddings.products(some), strict=True):
                alike = products > self._likeness * lengths[token] * lengths
                alike[token] = True
                self._groups[token] = np.flatnonzero(alike).astype(np.int32)
        return [self._groups[token] for token in tokens]
