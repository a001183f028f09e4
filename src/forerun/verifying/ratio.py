"""What the rules that compare the target's probabilities with the drafter's have in common."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import numpy as np

from forerun.sampling.finite import NotFiniteError
from forerun.sampling.rng import Rng
from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Drawn, Draws, Floats, Probs
from forerun.verifying.base import Verifier

Coupling = Callable[[Sequence[int], Rng], int]
"""Takes the tokens that were drafted at a node, and gives one that follows the target's distribution."""


class ScoredTree:
    """A tree with the target's logits. Probabilities are worked out only for the nodes that a rule visits."""

    def __init__(self, tree: DraftTree, logits: Floats, sampler: Sampler) -> None:
        self.tree = tree
        self.rng = sampler.dice
        self._logits = logits
        self._sampler = sampler

    def target_probs(self, node: int) -> Probs:
        logits = self._logits[node]
        branch = self.tree.branches[node]
        try:
            return self._sampler.law(logits, branch)
        except NotFiniteError:
            # A rule may look at a node that it then rejects. The request fails only if its path gets there.
            return self._sampler.law(np.zeros_like(logits), branch)

    def draws(self, node: int) -> Draws | None:
        """The node's sampled children. An end token has none: under a grammar, no distribution follows it."""
        return None if self.ends(node) else self.tree.draws.get(node)

    def ends(self, node: int) -> bool:
        return node > 0 and self.tree.tokens[node] in self._sampler.end_tokens

    def child(self, node: int, token: int) -> int:
        child = self.tree.child(node, token)
        assert child is not None, "a drawn token has no node"
        return child


class RatioRule(Verifier):
    """Where children were not sampled, the rule is to sample the target and compare, with noise that they never saw."""

    guarantee = "same-distribution"
    takes: Collection[Drawn] = ("ranked", "single", "independent", "distinct")

    @abstractmethod
    def advance(self, scored: ScoredTree, node: int, draws: Draws) -> Iterable[int]:
        """One or more tokens that follow `node`. All but the last are in the tree."""

    def verify(self, tree: DraftTree, logits: Floats, sampler: Sampler) -> Iterator[int]:
        scored = ScoredTree(tree, logits, sampler)
        node = 0
        while True:
            draws = scored.draws(node)
            tokens = self.advance(scored, node, draws) if draws else [scored.rng.pick(scored.target_probs(node))]
            for token in tokens:
                yield token
                child = tree.child(node, token)
                if child is None:
                    return
                node = child


class NodeRule(RatioRule):
    """Looks at one node's children at a time."""

    @abstractmethod
    def couple(self, target_probs: Probs, draft_probs: Probs, count: int, distinct: bool) -> Coupling:
        """Does the work that does not depend on which `count` tokens were drawn."""

    def advance(self, scored: ScoredTree, node: int, draws: Draws) -> Iterable[int]:
        coupling = self.couple(scored.target_probs(node), draws.law, len(draws.tokens), draws.distinct)
        return [coupling(draws.tokens, scored.rng)]
