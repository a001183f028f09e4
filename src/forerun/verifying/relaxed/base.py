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
        """Returns None to accept the token, or else the residual distribution for the next guess or the correction."""

    @abstractmethod
    def will_do(self, token: int, target_probs: Probs) -> bool:
        """Whether greedy decoding may take it in place of the likeliest. `target_probs` is at temperature 1."""

    def choose(self, tree: DraftTree, node: int, logits: Floats, sampler: Sampler) -> int:
        target_probs = sampler.law(logits, tree.branches[node], soft=True)
        guesses = [tree.tokens[child] for child in tree.children(node)]
        if sampler.greedy:
            best = sampler.draw(logits, tree.branches[node])
            if best in guesses:
                return best
            return next((token for token in guesses if target_probs[token] and self.will_do(token, target_probs)), best)

        draws = tree.draws.get(node)
        # A guess that was not sampled counts as drawn with certainty.
        drafts = draws.turns() if draws else ((token, one_hot(token, len(target_probs))) for token in guesses)
        for token, draft_probs in drafts:
            if not target_probs[token]:
                target_probs = residual(target_probs, draft_probs)
                continue
            residual_probs = self.judge(token, target_probs, draft_probs, sampler.dice)
            if residual_probs is None:
                return token
            target_probs = residual_probs
        return sampler.dice.pick(target_probs)
