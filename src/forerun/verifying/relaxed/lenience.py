"""Lenience (Leviathan et al., 2023)."""

from forerun.errors import check_number
from forerun.sampling.distributions import residual
from forerun.sampling.rng import Rng
from forerun.tree import Probs
from forerun.verifying.relaxed.base import Relaxed


class Lenient(Relaxed):
    """A guess is accepted with up to 1 / `lenience` times the target's probability."""

    def __init__(self, lenience: float = 0.3) -> None:
        self._lenience = check_number("lenience", lenience, 1e-6, 1)

    def judge(self, token: int, target_probs: Probs, draft_probs: Probs, rng: Rng) -> Probs | None:
        if rng.flip(target_probs[token] / (self._lenience * draft_probs[token])):
            return None
        return residual(target_probs, self._lenience * draft_probs)

    def will_do(self, token: int, target_probs: Probs) -> bool:
        return bool(target_probs[token] >= self._lenience * target_probs.max())
