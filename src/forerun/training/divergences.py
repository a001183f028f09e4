"""How far a drafter's distribution is from the target's, for each row.

Only the target's likeliest tokens are stored, so both are taken over those and one lump for all the others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_EPSILON = 1e-6  # keeps a divisor or a lump from being zero
_TINY = 1e-25  # keeps a logarithm finite


class Distributions(NamedTuple):
    """[rows, listed tokens and the lump]. A token that the drafter lacks has no weight in either."""

    target: Tensor
    draft: Tensor
    target_logs: Tensor
    draft_logs: Tensor


def coarse_distributions(logits: Tensor, places: Tensor, target_probs: Tensor) -> Distributions:
    """`places` says where each listed token is among the logits, or is -1."""
    known = (places >= 0) & (target_probs > 0)
    lump = (1 - target_probs.sum(1, keepdim=True)).clamp(min=_EPSILON)
    target = torch.cat([target_probs * known, lump], dim=1)
    target = target / target.sum(1, keepdim=True)
    draft = _CoarseSoftmax.apply(logits, places.clamp(min=0), known)  # type: ignore[no-untyped-call]
    return Distributions(target, draft, (target + _TINY).log(), (draft + _TINY).log())


class _CoarseSoftmax(torch.autograd.Function):
    """Makes one pass each way over the logits, in their own type. Built from parts, it would be a fifth of a step."""

    @staticmethod
    def forward(context: Any, logits: Tensor, places: Tensor, known: Tensor) -> Tensor:
        others = torch.softmax(logits, 1, logits.dtype)
        listed = others.gather(1, places).float() * known
        others[known.nonzero()[:, 0], places[known]] = 0
        probs = torch.cat([listed, others.sum(1, keepdim=True).float()], dim=1)
        probs /= probs.sum(1, keepdim=True)
        context.save_for_backward(others, places, probs)
        return probs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        others, places, probs = context.saved_tensors
        gradient = gradient - (gradient * probs).sum(1, keepdim=True)
        result = others * gradient[:, -1:].to(others.dtype)
        return result.scatter_add_(1, places, (gradient * probs)[:, :-1].to(others.dtype)), None, None


def forward_kl(probs: Distributions) -> Tensor:
    return (probs.target * (probs.target_logs - probs.draft_logs)).sum(1)


def reverse_kl(probs: Distributions) -> Tensor:
    return (probs.draft * (probs.draft_logs - probs.target_logs)).sum(1)


def jensen_shannon(probs: Distributions) -> Tensor:
    middle = ((probs.target + probs.draft) / 2 + _TINY).log()
    return (probs.target * (probs.target_logs - middle) + probs.draft * (probs.draft_logs - middle)).sum(1) / 2


def total_variation(probs: Distributions) -> Tensor:
    return (probs.target - probs.draft).abs().sum(1) / 2


def tvd_plus_plus(probs: Distributions) -> Tensor:
    """The value of total variation, and its policy gradient with the reward standardised (Goel et al., 2024)."""
    reward = (probs.target > probs.draft).float()
    advantage = (reward - reward.mean()) / (reward.std(correction=0) + _EPSILON)
    surrogate = -((probs.draft * advantage).detach() * probs.draft_logs).sum(1)
    return surrogate + (total_variation(probs) - surrogate).detach()


DIVERGENCES: dict[str, Callable[[Distributions], Tensor]] = {
    "forward-kl": forward_kl,
    "reverse-kl": reverse_kl,
    "js": jensen_shannon,
    "tv": total_variation,
    "tvd++": tvd_plus_plus,
}
