"""The MLP speculator (Wertheimer et al., 2024): each stage mixes the last state with a token's embedding."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from forerun.nn.decoder import Dimensions
from forerun.nn.drafters.base import UNWEIGHTED_EPSILON, USUAL_DEPTH, Description, Design, Network, Training
from forerun.nn.drafters.heads import MOST_HEADS
from forerun.nn.layers import Linear, RMSNorm
from forerun.nn.ops import Array, Ops
from forerun.nn.settings import Settings


class MlpSpeculator(Network):
    """The names are IBM's. With `tie_weights` the stages share everything but the first projection."""

    kind = "mlp-speculator"
    description = Description(
        "8 nodes from stages that mix a state with a token",
        "Wertheimer et al., 2024",
        "The tree is grown by confidence, where the paper's is fixed.",
    )
    training = Training(objectives=("griffin",), learns_head=True, learns_embeddings=True, works_in_targets_space=False)
    spare_tensors = r"(emb|head|proj|ln)\.\d+\.weight|ln\.\d+\.bias"  # copies of tied weights, or later stages
    differs_by_depth = True

    def __init__(self, settings: Settings, tensors: Collection[str], target: Dimensions, window: int) -> None:
        super().__init__(settings, tensors, target, window)
        inputs = target.check_width(settings.size("emb_dim", target.width))
        self.width = width = settings.size("inner_dim") if settings.get("inner_dim") else inputs
        self.taps = [target.final]
        self.depth = settings.size("n_predict", 3, MOST_HEADS)
        # After the last stage, the target's state is half of the mix, by variance.
        self.state_weight = 0.5 ** (0.5 / self.depth)
        self.token_weight = math.sqrt((1 - self.state_weight**2) * width / 2)

        is_tied = bool(settings.get("tie_weights"))
        stages = range(1 if is_tied else self.depth)
        projections = range(min(2, self.depth) if is_tied else self.depth)
        self.tables = [f"emb.{stage}" for stage in stages]
        self.norms = [RMSNorm(f"ln.{stage}", width, UNWEIGHTED_EPSILON, bias=True) for stage in stages]
        self.projections = [Linear(f"proj.{stage}", width if stage else inputs, width) for stage in projections]

    @classmethod
    def recognises(cls, config: Mapping[str, Any], tensors: Collection[str]) -> bool:
        return config.get("model_type") == "mlp_speculator"

    @classmethod
    def new_config(cls, design: Design) -> dict[str, Any]:
        depth = design.depth or USUAL_DEPTH
        return {
            "model_type": "mlp_speculator",
            "vocab_size": design.target.vocabulary,
            "emb_dim": design.target.width,
            "inner_dim": 0,
            "n_predict": depth,
            "top_k_tokens_per_head": [4] * depth,
            "tie_weights": True,
            "scale_input": True,
        }

    def fuse(self, ops: Ops, states: Array) -> Array:
        if not self.settings.get("scale_input"):
            return states
        return ops.rms_norm(states, None, UNWEIGHTED_EPSILON) * 0.5**0.5

    def step(self, ops: Ops, state: Array, depth: int) -> Array:
        stage = self._stage(depth)
        projection = self.projections[min(depth, len(self.projections) - 1)]
        mixed = projection(ops, state) * self.state_weight + self.embed(ops, self.tables[stage]) * self.token_weight
        return ops.gelu(self.norms[stage](ops, mixed))

    def head_name(self, depth: int) -> str:
        return f"head.{self._stage(depth)}"

    def _stage(self, depth: int) -> int:
        return min(depth, len(self.norms) - 1)
