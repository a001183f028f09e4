"""The mixtures of experts of Qwen3.5, 3.6 and 3.8, which have a gated shared expert beside the routed ones."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from forerun.nn.experts import MoE, count_and_top_k, gated_experts, router
from forerun.nn.families.qwen3_5 import Qwen3_5
from forerun.nn.layers import Linear, Sublayer, sigmoid_gated
from forerun.nn.ops import Array, Gating, Ops, Routing


@dataclass(eq=False)
class SharedExpert(Sublayer):
    mlp: Sublayer
    gate: Sublayer

    def __call__(self, ops: Ops, x: Array) -> Array:
        return sigmoid_gated(ops, self.mlp(ops, x), self.gate(ops, x))


class Qwen3_5Moe(Qwen3_5):
    model_type = "qwen3_5_moe_text"
    outer_model_types: ClassVar[tuple[str, ...]] = ("qwen3_5_moe",)
    keys: ClassVar[tuple[str, ...]] = (
        *Qwen3_5.keys,
        *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen3_5.defaults,
        "intermediate_size": 1,  # it has no dense MLP
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }
    gguf_architecture: ClassVar[str | None] = "qwen35moe"
    gguf_keys: ClassVar[Mapping[str, str]] = {
        **Qwen3_5.gguf_keys,
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    }

    def feed_forward(self, layer: str, index: int) -> MoE:
        name = f"{layer}.mlp"
        count, top_k = count_and_top_k(self.settings, "num_experts")
        shape = count, self.settings.size("moe_intermediate_size"), self.hidden_size
        return MoE(
            router=router(f"{name}.gate", self.hidden_size, count),
            experts=gated_experts(f"{name}.experts", shape, Routing(top_k), Gating(self.activation())),
            shared=SharedExpert(
                self.mlp(f"{name}.shared_expert", self.settings.size("shared_expert_intermediate_size")),
                Linear(f"{name}.shared_expert_gate", self.hidden_size, 1, keeps_type=True),
            ),
        )
