"""Rejection sampling with a looser test."""

from abc import abstractmethod

from forerun.sampling.distributions import one_hot, residual
from forerun.sampling.rng import Rng
from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Floats, Probs
from forerun.verifying.base import NodeByNode


class Relaxed(NodeByNode):
    """A token that a grammar, a ban or a cut has ruled out is never accepted."""

    guarantee = "lossy"
    takes = ("ranked", "single", "reused", "independent", "distinct")

    @abstractmethod
    def judge(self, token: int, target_probs: Probs, draft_probs: Probs, rng: Rng) -> Probs | None:
        """None accepts the token. Otherwise, the law that is left for the next guess or the correction."""

    @abstractmethod
    def will_do(self, token: int, target_probs: Probs) -> bool:
        """In place of the likeliest token, when decoding is greedy. The law is at temperature 1."""

    def choose(self, tree: DraftTree, node: int, logits: Floats, sampler: Sampler) -> int:
        target_probs = sampler.law(logits, tree.branches[node], soft=True)
        guesses = [tree.tokens[child] for child in tree.children(node)]
        if sampler.greedy:
            best = sampler.draw(logits, tree.branches[node])
            passing = (token for token in guesses if target_probs[token] and self.will_do(token, target_probs))
            return best if best in guesses else next(passing, best)
        draws = tree.draws.get(node)
        for token, draft_probs in draws.turns() if draws else ((t, one_hot(t, len(target_probs))) for t in guesses):
            if not target_probs[token]:
                target_probs = residual(target_probs, draft_probs)
            elif (left := self.judge(token, target_probs, draft_probs, sampler.dice)) is None:
                return token
            else:
                target_probs = left
        return sampler.dice.pick(target_probs)
