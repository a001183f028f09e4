"""The mixtures of experts of LFM2 and 2.5, whose first layers keep their MLP."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError, check_integer
from forerun.nn.experts import MoE, count_and_top_k, gated_experts, router
from forerun.nn.families.lfm2 import LFM_KEYS, Lfm2
from forerun.nn.layers import Sublayer
from forerun.nn.ops import Gating, Routing
from forerun.nn.settings import Settings
from forerun.nn.weights import Weight

_GGUF_SIGMOID = 2


class Lfm2Moe(Lfm2):
    model_type = "lfm2_moe"
    keys = (
        *LFM_KEYS,
        *("tie_embedding", "num_dense_layers", "num_experts", "num_experts_per_tok", "moe_intermediate_size"),
        *("use_expert_bias", "norm_topk_prob", "routed_scaling_factor"),
    )
    defaults = {
        **Lfm2.defaults,
        "intermediate_size": 7168,
        "block_auto_adjust_ff_dim": False,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1792,
        "use_expert_bias": True,
        "norm_topk_prob": True,
    }
    gguf_architecture = "lfm2moe"
    gguf_keys = {
        **Lfm2.gguf_keys,
        "leading_dense_block_count": "num_dense_layers",
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_gating_func": "expert_gating_func",
    }
    gguf_tensors = {**Lfm2.gguf_tensors, "feed_forward.expert_bias": "exp_probs_b.bias"}

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        if settings.get("expert_gating_func") != _GGUF_SIGMOID:
            raise ForerunError("lfm2moe.expert_gating_func must be the sigmoid: choose another file")
        settings.setdefault("num_dense_layers", 0)
        super().settings_from_gguf(settings, header)

    def feed_forward(self, layer: str, index: int) -> Sublayer:
        settings = self.settings
        if index < check_integer("num_dense_layers", settings["num_dense_layers"], 0):
            return super().feed_forward(layer, index)
        name = f"{layer}.feed_forward"
        count, top_k = count_and_top_k(settings, "num_experts")
        routing = Routing(
            top_k,
            is_sigmoid=True,
            renormalise=settings.flag("norm_topk_prob"),
            epsilon=1e-6,
            scale=settings.number("routed_scaling_factor", 1),
        )
        shape = count, settings.size("moe_intermediate_size"), self.hidden_size
        experts = gated_experts(f"{name}.experts", shape, routing, Gating("silu"), separate=("w1", "w3", "w2"))
        if settings.flag("use_expert_bias"):
            experts = experts._replace(selection_bias=Weight(f"{name}.expert_bias", (count,)))
        return MoE(router=router(f"{name}.gate", self.hidden_size, count), experts=experts)
