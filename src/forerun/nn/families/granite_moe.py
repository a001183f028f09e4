"""Granite 3's mixtures of experts: Granite with experts in place of each MLP."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError
from forerun.nn.experts import MoE, count_and_top_k, gated_experts, router
from forerun.nn.families.granite import Granite
from forerun.nn.layers import Sublayer
from forerun.nn.ops import Gating, Routing
from forerun.nn.settings import Settings


class GraniteMoe(Granite):
    model_type = "granitemoe"
    keys = (*(key for key in Granite.keys if key != "mlp_bias"), "num_local_experts", "num_experts_per_tok")
    defaults = {"num_local_experts": 8, "num_experts_per_tok": 2}
    gguf_architecture = "granitemoe"
    gguf_keys = {
        **Granite.gguf_keys,
        "expert_count": "num_local_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_shared_feed_forward_length": "shared_intermediate_size",
    }

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        if settings.get("shared_intermediate_size"):
            raise ForerunError("a Granite with a shared expert is not supported: choose another model")
        super().settings_from_gguf(settings, header)

    def feed_forward(self, layer: str, index: int) -> Sublayer:
        name = f"{layer}.block_sparse_moe"
        count, top_k = count_and_top_k(self.settings, "num_local_experts")
        shape = count, self.mlp_size, self.hidden_size
        fused = f"{name}.input_linear.weight", f"{name}.output_linear.weight"
        return MoE(
            router=router(f"{name}.router.layer", self.hidden_size, count),
            experts=gated_experts(f"{name}.experts", shape, Routing(top_k), Gating(self.activation()), fused=fused),
        )
