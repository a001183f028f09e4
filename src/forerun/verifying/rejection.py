"""Speculative sampling (Leviathan et al., 2023; Chen et al., 2023), applied to each child in turn."""

from forerun.sampling.distributions import residual
from forerun.sampling.rng import Rng
from forerun.tree import Draws, Probs
from forerun.verifying.ratio import Coupling, NodeRule


class Rejection(NodeRule):
    # It never looks past the first token that it rejects, so the later ones are as good as new.
    takes = (*NodeRule.takes, "reused")

    def couple(self, target_probs: Probs, draft_probs: Probs, count: int, distinct: bool) -> Coupling:
        return lambda tokens, rng: reject_in_turn(target_probs, Draws(draft_probs, list(tokens), distinct), rng)


def reject_in_turn(target_probs: Probs, draws: Draws, rng: Rng) -> int:
    """The first draft that is accepted, or else a sample from the residual distribution."""
    kept, target_probs = try_in_turn(target_probs, draws, rng)
    return rng.pick(target_probs) if kept is None else kept


def try_in_turn(target_probs: Probs, draws: Draws, rng: Rng) -> tuple[int | None, Probs]:
    """Accepts each draft with probability min(1, target / draft). If all fail, gives None and the residual."""
    for token, draft_probs in draws.turns():
        if rng.flip(target_probs[token] / draft_probs[token]):
            return token, target_probs
        target_probs = residual(target_probs, draft_probs)
    return None, target_probs
