"""A batch's loss: a divergence at each depth, and what the published methods add to it."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from forerun.training.batches import Batch
from forerun.training.divergences import DIVERGENCES, Distributions, coarse_distributions
from forerun.training.plan import ACROSS_STEPS
from forerun.training.students.base import Round, Student

_DEPTH_WEIGHT = 0.8
_ALIGNED_ROUNDS = 3
_BESIDE_STATES = 0.1  # EAGLE's weight of the divergence
_HASS_TOKENS = 10
_GRIFFIN_TOKENS = 3
_CORAL_WEIGHT, _CORAL_TEMPERATURE = 0.15, 0.07
_ADASPEC_SHARE = 0.4


class Objective(torch.nn.Module):
    """Gives the sum over the roots, so that batches of several processes add up."""

    def __init__(self, student: Student, names: Collection[str], reference: Student | None = None) -> None:
        super().__init__()
        self.student, self._names, self._references = student, names, [reference] if reference else []
        self._divergence = DIVERGENCES[next((name for name in names if name in DIVERGENCES), "forward-kl")]
        aligns = student.rounds == 1 and any(name in names for name in ACROSS_STEPS)
        self.rounds = min(_ALIGNED_ROUNDS, student.depth) if aligns else student.rounds

    def forward(self, batch: Batch) -> Tensor:
        student, names = self.student, self._names
        rounds = student.unroll(batch, self.rounds, detach="hass" in names)
        with torch.no_grad():
            referred = [own.unroll(batch, self.rounds) for own in self._references]
        total, reached = batch.top_probs.new_zeros(()), torch.ones_like(rounds[0].valid)
        for place, own in enumerate(rounds):
            probs = self._distributions(own, batch)
            losses = self._divergence(probs)
            counted = own.valid & reached & (student.places[batch.top_tokens[own.rows, 0]] >= 0)
            if referred:
                gaps = losses.detach() - self._divergence(self._distributions(referred[0][place], batch))
                counted = most_learnable(gaps, counted, batch)
            if student.predicts_states:
                wanted = batch.states[own.rows]
                misses = functional.smooth_l1_loss(own.state[:, : wanted.shape[1]].float(), wanted, reduction="none")
                losses = misses.mean(1) + _BESIDE_STATES * losses
            if "hass" in names:
                losses = losses - (probs.target * probs.draft_logs)[:, :_HASS_TOKENS].sum(1)
            if "coral" in names and own.depth:
                losses = losses + _CORAL_WEIGHT * misalignment(own, rounds[0], batch)
            if "griffin" in names:  # deeper rows count only where a tree would have had the true token
                best = own.logits.detach().topk(min(_GRIFFIN_TOKENS, own.logits.shape[1])).indices
                reached = reached & (best == student.places[batch.next_tokens[own.rows], None]).any(1)
            total = total + _DEPTH_WEIGHT**own.depth * (losses * counted).sum()
        return total / sum(_DEPTH_WEIGHT**own.depth for own in rounds)

    def _distributions(self, own: Round, batch: Batch) -> Distributions:
        return coarse_distributions(
            own.logits, self.student.places[batch.top_tokens[own.rows]], batch.top_probs[own.rows]
        )


def most_learnable(gaps: Tensor, counted: Tensor, batch: Batch) -> Tensor:
    """AdaSPEC (Hu et al., 2025): of each answer, the tokens where a model that has been trained does most better."""
    chosen, gaps = torch.zeros_like(counted), gaps.masked_fill(~counted, -torch.inf)
    for _, roots in batch.spans:
        chosen[roots][gaps[roots].topk(max(1, round(_ADASPEC_SHARE * int(counted[roots].sum())))).indices] = True
    return chosen & counted


def misalignment(later: Round, first: Round, batch: Batch) -> Tensor:
    """CORAL (Weng et al., 2025): of its text's first-round states, a position's own should be the nearest."""
    losses = []
    for _, roots in batch.spans:
        own, firsts = (functional.normalize(each.state[roots].float()) for each in (later, first))
        same = later.rows[roots] - first.rows[roots.start]
        losses.append(functional.cross_entropy((own @ firsts.T).float() / _CORAL_TEMPERATURE, same, reduction="none"))
    return torch.cat(losses)


@torch.no_grad()
def agreements(student: Student, batch: Batch) -> Sequence[tuple[int, int]]:
    """By depth: how often its first guess is the target's likeliest token, and of how many."""
    rounds = student.unroll(batch, student.depth)[: student.depth]
    hits = ((own.logits.argmax(1) == student.places[batch.top_tokens[own.rows, 0]]) & own.valid for own in rounds)
    return [(int(right.sum()), int(own.valid.sum())) for right, own in zip(hits, rounds, strict=True)]
