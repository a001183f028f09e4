"""Kangaroo (Liu et al., 2024): one attention layer between the target's first layers and its head."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from forerun.errors import ForerunError
from forerun.nn.decoder import Dimensions
from forerun.nn.drafters.base import Description, Design, Network, Training
from forerun.nn.drafters.layer import Layers, new_layer_config
from forerun.nn.ops import Array, Ops
from forerun.nn.settings import Settings


class Kangaroo(Network):
    """Every row starts from the target's own state at the exit layer, so the target runs that far on each guess."""

    kind = "kangaroo"
    description = Description(
        "Attention on an early exit, in a chain that ends at a token below 0.6",
        "Kangaroo, Liu et al., 2024",
        "On PyTorch the early layers are computed twice.",
    )
    growth: ClassVar[Mapping[str, Any]] = {"part": "chain", "length": 6, "confidence": 0.6}
    training = Training(options=("layers",), unroll_depth=1)
    token_offset = 0
    exits_early = True

    has_mlp: ClassVar[bool] = False
    layers_per_early_layer: ClassVar[int] = 10  # so by default the exit is a tenth of the way up

    def __init__(self, settings: Settings, tensors: Collection[str], target: Dimensions, window: int) -> None:
        super().__init__(settings, tensors, target, window)
        layers = Layers(Settings(settings, model_type="llama"), window)
        self.width = target.check_width(layers.family.hidden_size)
        self.taps = [settings.size("exit_layer", most=target.layers - 1)]
        self.input_norm = layers.family.norm("layers.0.input_layernorm")
        self.attention = layers.attention(0)
        self.norm = layers.family.norm("norm")
        self.mlp = layers.mlp(0) if self.has_mlp else None

    @classmethod
    def recognises(cls, config: Mapping[str, Any], tensors: Collection[str]) -> bool:
        return config.get("model_type") == "forerun_adapter" and bool(config.get("mlp")) == cls.has_mlp

    @classmethod
    def new_config(cls, design: Design) -> dict[str, Any]:
        layers = design.target.layers
        exit_layer = design.layers or max(1, layers // cls.layers_per_early_layer)
        if exit_layer >= layers:
            raise ForerunError(f"the exit must come before the last of the target's {layers} layers: lower --layers")
        return {
            **new_layer_config(design),
            "model_type": "forerun_adapter",
            "exit_layer": exit_layer,
            "mlp": cls.has_mlp,
        }

    def write_context(self, ops: Ops, fused: Array) -> None:
        self.attention.write_kv(ops, self.input_norm(ops, fused))

    def step(self, ops: Ops, state: Array, depth: int) -> Array:
        x = state + self.attention(ops, self.input_norm(ops, state))
        return self.mlp(ops, x) if self.mlp else x

    def read_out(self, ops: Ops, state: Array, depth: int) -> Array:
        return self.norm(ops, state)
