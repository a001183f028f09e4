"""Traversal verification (Weng et al., 2025): block verification for trees, from the leaves up."""

from collections.abc import Iterator

import numpy as np

from forerun.sampling.distributions import residual
from forerun.tree import Draws, Probs
from forerun.verifying.ratio import RatioRule, ScoredTree


class Traversal(RatioRule):
    def advance(self, scored: ScoredTree, node: int, draws: Draws) -> Iterator[int]:
        found = _visit(scored, node, 1)
        assert found
        last, target_probs = found
        yield from scored.tree.branches[last][len(scored.tree.branches[node]) :]
        yield scored.rng.pick(scored.target_probs(last) if target_probs is None else target_probs)


def _visit(scored: ScoredTree, node: int, weight: float) -> tuple[int, Probs | None] | None:
    """With a chance of `weight` on average: a node from here down, and its law if a rejection has changed that.

    A node is tried only when all those below it have failed.
    """
    if not (draws := scored.draws(node)):
        return (node, None) if scored.rng.flip(weight) else None
    target_probs = scored.target_probs(node)
    for token, draft_probs in draws.turns():
        share = min(1, weight * target_probs[token] / draft_probs[token])
        if share and (found := _visit(scored, scored.child(node, token), share)):
            return found
        spare = np.maximum(weight * target_probs - draft_probs, 0).sum()
        target_probs = residual(weight * target_probs, draft_probs)
        weight = 1 if weight == 1 else spare / (spare + 1 - weight)
    return (node, target_probs) if scored.rng.flip(weight) else None
