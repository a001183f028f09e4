"""GLM-4.7-Flash: latent attention, and experts that are chosen by biased sigmoids, beside a shared one."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from forerun.errors import ForerunError, check_integer, check_number
from forerun.nn.experts import MoE, count_and_top_k, gated_experts, router
from forerun.nn.families.llama import Llama
from forerun.nn.latent_attention import LatentShape, latent_attention
from forerun.nn.layers import Attention, Sublayer
from forerun.nn.ops import Gating, Routing
from forerun.nn.rope import FULL
from forerun.nn.settings import Settings
from forerun.nn.weights import Weight

_LAYER = re.compile(r"model\.layers\.(\d{1,6})\.")
_OTHER_NAMES = {"head_dim": "qk_rope_head_dim", "num_local_experts": "n_routed_experts"}  # transformers takes either
_GGUF_SIGMOID = 2  # as expert_gating_func


class Glm4MoeLite(Llama):
    model_type = "glm4_moe_lite"
    keys = (
        *("hidden_act", "attention_bias", "mlp_layer_types", "num_nextn_predict_layers"),
        *("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "rope_interleave"),
        *("n_routed_experts", "num_local_experts", "n_shared_experts", "num_experts_per_tok", "moe_intermediate_size"),
        *("n_group", "topk_group", "norm_topk_prob", "routed_scaling_factor"),
    )
    defaults = {
        "vocab_size": 154880,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "v_head_dim": 256,
        "rope_interleave": True,
        "n_routed_experts": 64,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.8,
    }
    gguf_architecture = "deepseek2"
    gguf_keys = {
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.key_length_mla": "qk_head_dim",
        "attention.value_length_mla": "v_head_dim",
        "leading_dense_block_count": "first_k_dense_replace",
        "expert_count": "n_routed_experts",
        "expert_shared_count": "n_shared_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_gating_func": "scoring_func",
        "expert_weights_norm": "norm_topk_prob",
        "expert_weights_scale": "routed_scaling_factor",
    }
    gguf_tensors = {"mlp.gate.e_score_correction_bias": "exp_probs_b.bias"}
    gguf_interleaves_rope = False  # the converter leaves the rows as they are

    def __init__(self, config: Mapping[str, Any]) -> None:
        renamed = {name: config[other] for other, name in _OTHER_NAMES.items() if config.get(other) is not None}
        settings = Settings({**self.defaults, **config, **renamed})
        # The base class makes its RoPE for head_dim.
        super().__init__({**settings, "head_dim": settings.size("qk_rope_head_dim"), "num_key_value_heads": 1})
        if settings.flag("attention_bias"):
            raise settings.unsupported("attention_bias")
        if set(self.layer_types) != {FULL}:
            raise settings.unsupported("layer_types")
        if (rope := self.rope_settings()[FULL])["rope_type"] != "default":
            raise rope.unsupported("rope_type")
        self.drafting_layers = check_integer("num_nextn_predict_layers", config.get("num_nextn_predict_layers") or 0, 0)

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        _check_like_glm(settings, header)
        rope_dim = check_integer("rope.dimension_count", header.get("rope.dimension_count"), 2)
        key_dim = check_integer("attention.key_length_mla", settings["qk_head_dim"], rope_dim + 1)
        settings.update(head_dim=rope_dim, partial_rotary_factor=1, qk_nope_head_dim=key_dim - rope_dim)
        dense = check_integer("leading_dense_block_count", settings.get("first_k_dense_replace", 0), 0)
        layers = range(settings["num_hidden_layers"])
        settings["mlp_layer_types"] = ["dense" if index < dense else "sparse" for index in layers]
        settings["routed_scaling_factor"] = settings.get("routed_scaling_factor") or 1
        settings.setdefault("norm_topk_prob", False)
        settings.setdefault("q_lora_rank", None)

    def tensor_name(self, stored: str) -> str | None:
        """The layers after the last are for multi-token prediction."""
        layer = _LAYER.match(stored)
        is_for_drafting = layer and self.layers <= int(layer[1]) < self.layers + self.drafting_layers
        return None if is_for_drafting else stored

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        settings = self.settings
        shape = LatentShape(
            width=self.hidden_size,
            heads=self.heads,
            query_rank=None if settings["q_lora_rank"] is None else settings.size("q_lora_rank"),
            kv_rank=settings.size("kv_lora_rank", most=4096),
            plain_dim=settings.size("qk_nope_head_dim", most=4096),
            rope_dim=self.head_dim,
            value_dim=settings.size("v_head_dim", most=4096),
            is_interleaved=settings.flag("rope_interleave"),
        )
        return latent_attention(name, shape, self.ropes[FULL])

    def feed_forward(self, layer: str, index: int) -> Sublayer:
        name = f"{layer}.mlp"
        if self._mlp_types[index] == "dense":
            return self.mlp(name)
        settings = self.settings
        if settings.size("topk_group", 1) != settings.size("n_group", 1):  # choosing every group changes nothing
            raise settings.unsupported("n_group" if "n_group" in settings else "topk_group")
        if not settings["n_shared_experts"]:
            raise settings.unsupported("n_shared_experts")
        count, top_k = count_and_top_k(settings, "n_routed_experts")
        inner = settings.size("moe_intermediate_size")
        routing = Routing(
            top_k,
            is_sigmoid=True,
            renormalise=settings.flag("norm_topk_prob"),
            epsilon=1e-20,
            scale=check_number("routed_scaling_factor", settings["routed_scaling_factor"], 0, 1e6),
        )
        experts = gated_experts(f"{name}.experts", (count, inner, self.hidden_size), routing, Gating(self.activation()))
        return MoE(
            router=router(f"{name}.gate", self.hidden_size, count),
            experts=experts._replace(selection_bias=Weight(f"{name}.gate.e_score_correction_bias", (count,))),
            shared=self.mlp(f"{name}.shared_experts", inner * settings.size("n_shared_experts", most=64)),
        )

    @cached_property
    def _mlp_types(self) -> list[str]:
        usual = ["dense"] + ["sparse"] * (self.layers - 1)
        return self.settings.per_layer("mlp_layer_types", usual, ("dense", "sparse"))


def _check_like_glm(settings: Settings, header: Mapping[str, Any]) -> None:
    """llama.cpp has one architecture for this family, DeepSeek's and others, whose further features are refused."""
    # GLM's files may name no function. Of the files that name none, only they have a selection bias.
    has_selection_bias = any(name.endswith(".exp_probs_b.bias") for name in settings["tensor_shapes"])
    is_sigmoid = header.get("expert_gating_func", _GGUF_SIGMOID if has_selection_bias else None) == _GGUF_SIGMOID
    groups = header.get("expert_group_count") or 1
    features = {
        "a file without attention.key_length_mla": "attention.key_length_mla" not in header,
        "rope.scaling": bool(settings["rope_scaling"]),
        "an expert_gating_func other than the sigmoid": "expert_count" in header and not is_sigmoid,
        "choosing among groups of experts (expert_group_count)": (header.get("expert_group_used_count") or 1) != groups,
        "expert_shared_count = 0": "expert_count" in header and not header.get("expert_shared_count"),
    }
    for feature, is_present in features.items():
        if is_present:
            raise ForerunError(f"in the architecture deepseek2, {feature} is not supported: choose another model")
    settings.update(n_group=1, topk_group=1)
