"""What Medusa, Hydra and ReDrafter share: residual blocks before a head, on the target's last final state."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.nn.decoder import HEAD, Dimensions
from forerun.nn.drafters.base import UNWEIGHTED_EPSILON, USUAL_DEPTH, Design, Network, Training
from forerun.nn.layers import Linear, Sublayer
from forerun.nn.ops import Array, Ops
from forerun.nn.settings import Settings

MOST_HEADS = 32


class ResidualBlocks(Sublayer):
    """With `inputs`, a projection from that width comes first."""

    def __init__(self, name: str, settings: Settings, width: int, inputs: int | None = None) -> None:
        self.input = Linear(f"{name}.input", inputs, width, bias=True) if inputs else None
        count = settings.size("num_hidden_layers", 1, most=16)
        bias = bool(settings.get("medusa_fc_bias"))
        self.layers = [Linear(f"{name}.layers.{index}", width, width, bias) for index in range(count)]

    def __call__(self, ops: Ops, x: Array) -> Array:
        if self.input:
            x = self.input(ops, x)
        for layer in self.layers:
            x = x + ops.silu(layer(ops, x))
        return x


class Heads(Network):
    """The names of its settings and tensors are vLLM's for Medusa."""

    training = Training(learns_head=True, adds_to_stream=r"\.layers\.", starts_stream=r"\.input\.")
    spare_tensors = r"lm_heads\.\d+\.weight"  # copies of a shared head
    differs_by_depth = True

    def __init__(self, settings: Settings, tensors: Collection[str], target: Dimensions, window: int) -> None:
        super().__init__(settings, tensors, target, window)
        self.taps = [target.final]
        self.width = target.check_width(settings.size("hidden_size", target.width))
        self.depth = settings.size("num_heads", 5, MOST_HEADS)

    def head_name(self, depth: int) -> str:
        is_shared = self.settings.get("original_lm_head") or not self.differs_by_depth
        return HEAD if is_shared else f"lm_heads.{depth}"

    def normed_token(self, ops: Ops) -> Array:
        return ops.rms_norm(self.embed(ops), None, UNWEIGHTED_EPSILON)

    def stand_ins(self) -> dict[str, str]:
        return {f"{HEAD}.weight": "lm_heads.0.weight"} if self.heads == [HEAD] else {}

    def vocabulary_tensors(self, tokens: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        return {"token_map": tokens} if "truncated_vocab_size" in self.settings else {}


def new_heads_config(design: Design) -> dict[str, Any]:
    # vLLM takes any key with "num" and "heads" for the count of heads, so there is no other.
    return {
        "hidden_size": design.target.width,
        "vocab_size": design.target.vocabulary,
        "torch_dtype": "bfloat16",
        "num_heads": design.depth or USUAL_DEPTH,
        "num_hidden_layers": 1,
        "medusa_fc_bias": True,
        "truncated_vocab_size": design.vocabulary,
    }
