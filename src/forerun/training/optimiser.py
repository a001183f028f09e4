"""An optimiser for learning from few tokens."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.85
_FADING = 0.8  # of the inputs' mean squares, from one step to the next
# Muon's quintic, which takes singular values close to 1 in a few rounds (Jordan et al., 2024).
_QUINTIC = (3.4445, -4.7750, 2.0315)
_ROUNDS = 5


class ScaledMuon(torch.optim.AdamW):
    """Each group is one weight. Vectors follow AdamW.

    A matrix follows Muon, in the coordinates in which each of its inputs has size 1. So a step moves its outputs by
    about the rate, however unlike in size the dimensions of the target's states are. Decorrelating the inputs as well
    learns no faster. PyTorch's own Muon insists on bfloat16, which is very slow on a processor without it.
    """

    def __init__(self, groups: Iterable[dict[str, Any]]) -> None:
        super().__init__(groups, betas=(0.9, 0.95), weight_decay=0)
        self.precision = torch.float32

    def observe(self, squares: Mapping[str, Tensor]) -> None:
        """Takes the mean square of each input of each matrix, by name."""
        for group in self.param_groups:
            if (fresh := squares.get(group["name"])) is not None:
                state = self.state[group["params"][0]]
                state["squares"] = fresh.lerp(state.get("squares", fresh), _FADING)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (weight,) = group["params"]
            if weight.ndim != 2 or weight.grad is None:
                continue
            gradient = weight.grad
            weight.grad = None  # so that AdamW passes over it
            state = self.state[weight]
            if "momentum" not in state:
                state["momentum"] = torch.zeros_like(gradient)
            momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
            nesterov = gradient.lerp_(momentum, _MOMENTUM)
            scales = unit_scales(state["squares"])
            direction = _orthogonal(nesterov.mul_(scales).to(self.precision))
            outputs, inputs = weight.shape
            weight.addcmul_(direction, scales, value=-group["lr"] * max(1, outputs / inputs) ** 0.5)
        super().step()


def unit_scales(squares: Tensor) -> Tensor:
    """An input that is nearly always zero must not get a huge weight."""
    return (squares + 0.1 * squares.median() + 1e-12).rsqrt()


def _orthogonal(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration: the same singular vectors, with singular values near 1."""
    linear, cubic, quintic = _QUINTIC
    is_tall = len(matrix) > matrix.shape[1]
    rows: Tensor = (matrix.T if is_tall else matrix) / (matrix.float().norm() + 1e-20)
    for _ in range(_ROUNDS):
        gram = rows @ rows.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        rows = torch.addmm(rows, polynomial, rows, beta=linear)
    return rows.T if is_tall else rows
