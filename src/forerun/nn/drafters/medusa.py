"""Medusa (Cai et al., 2024): a head for each depth, all on the same state."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from forerun.nn.decoder import Dimensions
from forerun.nn.drafters.base import Description, Design
from forerun.nn.drafters.heads import Heads, ResidualBlocks, new_heads_config
from forerun.nn.ops import Array, Ops
from forerun.nn.settings import Settings


class Medusa(Heads):
    """It reads its authors' format and vLLM's."""

    kind = "medusa"
    description = Description(
        "8 nodes from a head for each depth",
        "Medusa, Cai et al., 2024",
        "The tree is grown by confidence, where the paper's is fixed. "
        "Verification is exact, and the target is not tuned.",
    )
    ignores_guesses = True

    def __init__(self, settings: Settings, tensors: Collection[str], target: Dimensions, window: int) -> None:
        if "medusa_num_heads" in settings:
            settings = _from_authors_format(settings, tensors)
        super().__init__(settings, tensors, target, window)
        self.blocks = [ResidualBlocks(f"blocks.{depth}", settings, self.width) for depth in range(self.depth)]

    @classmethod
    def recognises(cls, config: Mapping[str, Any], tensors: Collection[str]) -> bool:
        return "medusa_num_heads" in config or config.get("model_type") == "medusa"

    @classmethod
    def new_config(cls, design: Design) -> dict[str, Any]:
        return {"model_type": "medusa", "architectures": ["MedusaModel"], **new_heads_config(design)}

    def step(self, ops: Ops, state: Array, depth: int) -> Array:
        return state

    def read_out(self, ops: Ops, state: Array, depth: int) -> Array:
        return self.blocks[depth](ops, state)

    @classmethod
    def usual_name(cls, stored: str) -> str:
        name = re.sub(r"^medusa_heads?\.", "", super().usual_name(stored))
        name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name)
        return re.sub(r"^(\d+)\.\d+\.weight$", r"lm_heads.\1.weight", name)


def _from_authors_format(config: Settings, tensors: Collection[str]) -> Settings:
    """Some published configs give fewer heads than their files hold."""
    heads = {found[1] for name in tensors if (found := re.match(r"blocks\.(\d+)\.", name))}
    return Settings(
        num_heads=len(heads) or config["medusa_num_heads"],
        num_hidden_layers=config.get("medusa_num_layers"),
        medusa_fc_bias=True,
    )
