"""A transformers model's hidden states, numbered as `PassSpec.taps` numbers them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from forerun.errors import ForerunError


class _Reached(BaseException):
    """Ends a pass early."""


def chosen_states(result: Any, layers: Sequence[int], depth: int) -> Tensor:
    """[layers, sequences, rows, width], from a pass's result. Its last hidden state has had the final norm."""
    if not layers:
        return torch.empty(0, len(result.logits), 0, 0, device=result.logits.device)
    if depth in layers or len(result.hidden_states or ()) != depth + 1:
        raise ForerunError("PyTorch does not show these hidden states of this model: choose another drafter")
    return torch.stack([result.hidden_states[min(layer, depth)].float() for layer in layers])


def state_entering(network: Any, layer: int, depth: int, run: Callable[[], object]) -> Tensor:
    """The hidden state that enters this layer when `run` makes a pass. The pass stops there."""

    def stop(_: object, args: tuple[Tensor, ...], kwargs: dict[str, Any]) -> None:
        raise _Reached(args[0] if args else kwargs["hidden_states"])

    with layers_of(network, depth)[layer].register_forward_pre_hook(stop, with_kwargs=True):
        try:
            run()
        except _Reached as reached:
            return torch.as_tensor(reached.args[0])
    raise ForerunError("this model cannot be left at an early layer: choose another drafter")


def layers_of(network: Any, depth: int) -> torch.nn.ModuleList:
    for module in network.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth:
            return module
    raise ForerunError("this model has no plain stack of layers: choose another drafter")
