"""Granite 3's mixtures of experts: Granite with experts in place of each MLP."""

from collections.abc import Mapping
from typing import Any, ClassVar

from forerun.nn.experts import MoE, count_and_top_k, gated_experts, router
from forerun.nn.families.granite import Granite
from forerun.nn.layers import Sublayer
from forerun.nn.ops import Gating, Routing


class GraniteMoe(Granite):
    model_type = "granitemoe"
    keys: ClassVar[tuple[str, ...]] = (
        *(key for key in Granite.keys if key != "mlp_bias"),
        "num_local_experts",
        "num_experts_per_tok",
    )
    defaults: ClassVar[Mapping[str, Any]] = {"num_local_experts": 8, "num_experts_per_tok": 2}
    gguf_architecture = "granitemoe"

    def feed_forward(self, layer: str, index: int) -> Sublayer:
        return self.moe(layer)

    def moe(self, layer: str) -> MoE:
        name = f"{layer}.block_sparse_moe"
        count, top_k = count_and_top_k(self.settings, "num_local_experts")
        shape = count, self.mlp_size, self.hidden_size
        fused = f"{name}.input_linear.weight", f"{name}.output_linear.weight"
        return MoE(
            router=router(f"{name}.router.layer", self.hidden_size, count),
            experts=gated_experts(f"{name}.experts", shape, Routing(top_k), Gating(self.activation()), fused=fused),
        )
