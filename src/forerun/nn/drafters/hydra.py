"""Hydra (Ankner et al., 2024): Medusa's heads, each of which also reads the guesses before its own."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from forerun.nn.decoder import Dimensions
from forerun.nn.drafters.base import Description, Design
from forerun.nn.drafters.heads import Heads, ResidualBlocks, new_heads_config
from forerun.nn.ops import Array, Ops
from forerun.nn.settings import Settings


class Hydra(Heads):
    """Its state is the target's, followed by the embedding of each token from the root on."""

    kind = "hydra"
    description = Description(
        "8 nodes from heads that read the guesses before theirs",
        "Hydra, Ankner et al., 2024",
        "The tree is grown by confidence, where the paper's is fixed. Hydra++'s attention layer is left out.",
    )
    training = replace(Heads.training, objectives=("griffin",))

    def __init__(self, settings: Settings, tensors: Collection[str], target: Dimensions, window: int) -> None:
        super().__init__(settings, tensors, target, window)
        self.blocks = [
            ResidualBlocks(f"blocks.{depth}", settings, self.width, inputs=(depth + 2) * self.width)
            for depth in range(self.depth)
        ]

    @classmethod
    def recognises(cls, config: Mapping[str, Any], tensors: Collection[str]) -> bool:
        return config.get("model_type") == "forerun_heads" and config.get("carries") == "tokens"

    @classmethod
    def new_config(cls, design: Design) -> dict[str, Any]:
        return {"model_type": "forerun_heads", "carries": "tokens", **new_heads_config(design)}

    def step(self, ops: Ops, state: Array, depth: int) -> Array:
        return ops.concat(state, self.normed_token(ops))

    def read_out(self, ops: Ops, state: Array, depth: int) -> Array:
        return self.blocks[depth](ops, state)
