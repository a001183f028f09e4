"""ReDrafter (Cheng et al., 2024): one head for every depth, over the target's state and a recurrent one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from forerun.nn.decoder import Dimensions
from forerun.nn.drafters.base import Description, Design
from forerun.nn.drafters.heads import Heads, ResidualBlocks, new_heads_config
from forerun.nn.layers import Linear
from forerun.nn.ops import Array, Ops
from forerun.nn.settings import Settings


class ReDrafter(Heads):
    """Its state is the target's, followed by the recurrent one, which starts as the root's embedding."""

    kind = "redrafter"
    description = Description(
        "A beam of 3 by 3 from one recurrent head",
        "ReDrafter, Cheng et al., 2024",
        "Beams that are dropped stay in the tree.",
    )
    growth = {"part": "beam", "width": 3, "depth": 3}
    training = replace(Heads.training, objectives=("griffin",))
    differs_by_depth = False

    def __init__(self, settings: Settings, tensors: Collection[str], target: Dimensions, window: int) -> None:
        super().__init__(settings, tensors, target, window)
        self.recurrence = Linear("recurrence", 2 * self.width, self.width, bias=True)
        self.blocks = ResidualBlocks("blocks.0", settings, self.width, inputs=2 * self.width)

    @classmethod
    def recognises(cls, config: Mapping[str, Any], tensors: Collection[str]) -> bool:
        return config.get("model_type") == "forerun_heads" and config.get("carries") == "state"

    @classmethod
    def new_config(cls, design: Design) -> dict[str, Any]:
        return {"model_type": "forerun_heads", "carries": "state", **new_heads_config(design)}

    def step(self, ops: Ops, state: Array, depth: int) -> Array:
        token = self.normed_token(ops)
        if depth == 0:
            return ops.concat(state, token)
        recurrent = ops.silu(self.recurrence(ops, ops.concat(state[:, self.width :], token)))
        return ops.concat(state[:, : self.width], recurrent)

    def read_out(self, ops: Ops, state: Array, depth: int) -> Array:
        return self.blocks(ops, state)
