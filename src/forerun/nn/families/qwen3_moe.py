"""Qwen3's mixtures of experts, such as 30B-A3B and Qwen3-Coder: Qwen3 with experts in place of its MLPs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from forerun.nn.experts import MoE, count_and_top_k, gated_experts, router
from forerun.nn.families.qwen3 import Qwen3
from forerun.nn.layers import Sublayer
from forerun.nn.ops import Gating, Routing
from forerun.nn.rope import SLIDING
from forerun.nn.settings import Settings


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    keys = (
        *("hidden_act", "attention_bias", "use_sliding_window", "decoder_sparse_step", "mlp_only_layers"),
        *("moe_intermediate_size", "num_experts", "num_local_experts", "num_experts_per_tok", "norm_topk_prob"),
    )
    defaults = {
        "intermediate_size": 6144,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }
    gguf_architecture = "qwen3moe"
    gguf_keys = {
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        super().settings_from_gguf(settings, header)
        settings["norm_topk_prob"] = True  # llama.cpp always does

    def feed_forward(self, layer: str, index: int) -> Sublayer:
        settings = self.settings
        dense_layers = settings.get("mlp_only_layers") or []
        if not isinstance(dense_layers, list):
            raise settings.unsupported("mlp_only_layers")
        if index in dense_layers or (index + 1) % settings.size("decoder_sparse_step", 1):
            return super().feed_forward(layer, index)
        # Published configs have the first name, and transformers now writes the second.
        count_key = "num_local_experts" if "num_local_experts" in settings else "num_experts"
        count, top_k = count_and_top_k(settings, count_key)
        shape = count, settings.size("moe_intermediate_size"), self.hidden_size
        routing = Routing(top_k, renormalise=settings.flag("norm_topk_prob"))
        return MoE(
            router=router(f"{layer}.mlp.gate", self.hidden_size, count),
            experts=gated_experts(f"{layer}.mlp.experts", shape, routing, Gating(self.activation())),
        )

    @cached_property
    def layer_types(self) -> list[str]:
        """Its window, if it has one, is in every layer."""
        return [SLIDING] * self.layers
