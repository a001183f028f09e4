"""Traversal verification (Weng et al., 2025): block verification for trees, from the leaves up."""

from collections.abc import Iterator

from forerun.sampling.distributions import residual
from forerun.tree import Draws, Probs
from forerun.verifying.block import weight_after_rejection
from forerun.verifying.ratio import RatioRule, ScoredTree


class Traversal(RatioRule):
    def advance(self, scored: ScoredTree, node: int, draws: Draws) -> Iterator[int]:
        found = _visit(scored, node, 1)
        assert found, "a weight of 1 always keeps a node"
        last, target_probs = found
        yield from scored.tree.branches[last][len(scored.tree.branches[node]) :]
        yield scored.rng.pick(scored.target_probs(last) if target_probs is None else target_probs)


def _visit(scored: ScoredTree, node: int, weight: float) -> tuple[int, Probs | None] | None:
    """Tries the nodes from here down, each only when all those below it have failed.

    With a probability of `weight` on average, it returns the node that is kept, and the residual distribution there if
    that node had children. Otherwise it returns None.
    """
    draws = scored.draws(node)
    if draws is None:
        return (node, None) if scored.rng.flip(weight) else None
    target_probs = scored.target_probs(node)
    for token, draft_probs in draws.turns():
        child_weight = min(1, weight * target_probs[token] / draft_probs[token])
        found = _visit(scored, scored.child(node, token), child_weight) if child_weight else None
        if found:
            return found
        scaled_probs = weight * target_probs
        target_probs = residual(scaled_probs, draft_probs)
        weight = weight_after_rejection(weight, scaled_probs, draft_probs)
    return (node, target_probs) if scored.rng.flip(weight) else None
