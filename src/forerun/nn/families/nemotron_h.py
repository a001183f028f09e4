"""Nemotron-H, Nano 2, 3 and 3.5: each layer has just one of Mamba-2, attention without RoPE, an MLP or experts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from forerun.errors import ForerunError, check_number
from forerun.nn.experts import MoE, count_and_top_k, router
from forerun.nn.families.hybrid import LINEAR, MOST_MAMBA_SIZE, has_tensor, layers_with, mamba2, with_new_names
from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention, Linear, Residual, Sublayer
from forerun.nn.ops import Array, Experts, Gating, KvSlot, Ops, Routing, ScanSlot, Scoring
from forerun.nn.recurrent import MOST_TAPS, Mamba2
from forerun.nn.rope import FULL, LONGEST_CONTEXT
from forerun.nn.settings import Settings
from forerun.nn.weights import Part, Weight

MLP = "mlp"
MOE = "moe"
_PATTERN_LETTERS = {"M": LINEAR, "*": FULL, "-": MLP, "E": MOE}
# Each of these wins over its newer name, as in transformers.
_OLD_KEYS = {
    "layer_types": "layers_block_type",
    "num_local_experts": "n_routed_experts",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
}
_GGUF_LAYER_TYPES = {"ssm_in.weight": LINEAR, "ffn_up.weight": MLP, "ffn_gate_inp.weight": MOE}
_GGUF_MODULES = {
    "norm": "attn_norm",
    "mixer.in_proj": "ssm_in",
    "mixer.conv1d": "ssm_conv1d",
    "mixer.norm": "ssm_norm",
    "mixer.out_proj": "ssm_out",
    "mixer.q_proj": "attn_q",
    "mixer.k_proj": "attn_k",
    "mixer.v_proj": "attn_v",
    "mixer.o_proj": "attn_output",
    "mixer.up_proj": "ffn_up",
    "mixer.down_proj": "ffn_down",
    "mixer.gate": "ffn_gate_inp",
    "mixer.shared_experts.up_proj": "ffn_up_shexp",
    "mixer.shared_experts.down_proj": "ffn_down_shexp",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
}


@dataclass(eq=False, kw_only=True)
class SquaredReluMLP(Sublayer):
    up_proj: Sublayer
    down_proj: Sublayer

    def __call__(self, ops: Ops, x: Array) -> Array:
        positive = ops.clamp(self.up_proj(ops, x), low=0)
        return self.down_proj(ops, positive * positive)


@dataclass(eq=False, kw_only=True)
class LatentMoE(Sublayer):
    """The routed experts work in a narrower space than the router and the shared expert."""

    router: Sublayer
    to_latent: Sublayer
    experts: Experts
    from_latent: Sublayer
    shared: Sublayer

    def __call__(self, ops: Ops, x: Array) -> Array:
        routed = ops.experts(self.to_latent(ops, x), self.router(ops, x), self.experts)
        return self.from_latent(ops, routed) + self.shared(ops, x)


class NemotronH(Llama):
    model_type = "nemotron_h"
    keys = (
        *_OLD_KEYS,
        *("layers_block_type", "hybrid_override_pattern", "layer_norm_epsilon", "mlp_hidden_act", "mlp_bias"),
        *("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel", "mamba_hidden_act"),
        *("time_step_limit", "use_conv_bias", "use_bias"),
        *("n_routed_experts", "num_experts_per_tok", "n_group", "topk_group", "norm_topk_prob"),
        *("routed_scaling_factor", "moe_intermediate_size", "moe_shared_expert_intermediate_size", "moe_latent_size"),
    )
    defaults = {
        "vocab_size": 131072,
        "intermediate_size": 21504,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "mlp_hidden_act": "relu2",
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "moe_intermediate_size": 7688,
        "moe_shared_expert_intermediate_size": 7688,
    }
    gguf_architecture = "nemotron_h"
    more_gguf_architectures = ("nemotron_h_moe",)
    gguf_keys = {
        "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",  # a file has either or both
        "ssm.conv_kernel": "conv_kernel",
        "ssm.state_size": "ssm_state_size",
        "ssm.group_count": "n_groups",
        "ssm.time_step_rank": "mamba_num_heads",
        "ssm.inner_size": "mamba_width",
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        "expert_shared_count": "n_shared_experts",  # the length above is of them all
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "expert_weights_norm": "norm_topk_prob",
        "expert_weights_scale": "routed_scaling_factor",
        "moe_latent_size": "moe_latent_size",
    }
    gguf_tensors = {
        **{f"{ours}.{end}": f"{theirs}.{end}" for ours, theirs in _GGUF_MODULES.items() for end in ("weight", "bias")},
        "mixer.dt_bias": "ssm_dt.bias",
        "mixer.A_log": "ssm_a",
        "mixer.D": "ssm_d",
        "mixer.gate.e_score_correction_bias": "exp_probs_b.bias",
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        renamed = {new: config[old] for old, new in _OLD_KEYS.items() if config.get(old) is not None}
        settings = Settings({**config, **renamed})
        kinds = _listed_layer_types(settings)
        super().__init__({**settings, "layers_block_type": kinds, "num_hidden_layers": len(kinds)})
        self.epsilon = check_number("layer_norm_epsilon", self.settings["layer_norm_epsilon"], 0, 1)

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        """The tensors say what each layer is, since the converter can leave the MLPs out of the header."""
        shapes = settings["tensor_shapes"]
        settings["layer_types"] = [
            next((kind for tensor, kind in _GGUF_LAYER_TYPES.items() if f"blk.{index}.{tensor}" in shapes), FULL)
            for index in range(settings["num_hidden_layers"])
        ]
        layers_with(settings, "num_key_value_heads")
        mlp_sizes = (shape[0] for name, shape in shapes.items() if name.endswith(".ffn_up.weight") and shape)
        settings["intermediate_size"] = next(mlp_sizes, 1)
        settings["mamba_head_dim"] = settings.size("mamba_width") // settings.size("mamba_num_heads")
        settings["use_conv_bias"] = has_tensor(settings, "ssm_conv1d.bias")
        settings["mlp_bias"] = has_tensor(settings, "ffn_down.bias")
        settings.setdefault("norm_topk_prob", False)
        for key in ("moe_latent_size", "n_group", "topk_group"):
            settings[key] = settings.get(key) or None  # to llama.cpp, 0 is off

    def tensor_name(self, stored: str) -> str | None:
        name = re.sub(r"^backbone\.", "model.", stored)
        name = re.sub(r"^model\.embeddings?\.", "model.embed_tokens.", name)
        return re.sub(r"^model\.norm_f\.", "model.norm.", name)

    def context(self) -> int:
        return min(self.stated_context, LONGEST_CONTEXT)

    def layer(self, name: str, index: int) -> list[Sublayer]:
        return [Residual(self.norm(f"{name}.norm"), self._mixer(f"{name}.mixer", index))]

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        """transformers ignores the config's attention_bias, window and RoPE."""
        query_width = self.heads * self.head_dim
        kv_width = self.kv_heads * self.head_dim
        return Attention(
            q_proj=Linear(f"{name}.q_proj", self.hidden_size, query_width),
            k_proj=Linear(f"{name}.k_proj", self.hidden_size, kv_width),
            v_proj=Linear(f"{name}.v_proj", self.hidden_size, kv_width),
            o_proj=Linear(f"{name}.o_proj", query_width, self.hidden_size),
            heads=self.heads,
            slot=KvSlot(name, self.kv_heads, self.head_dim),
            rope=None,
            scoring=Scoring(self.head_dim**-0.5),
        )

    @cached_property
    def layer_types(self) -> list[str]:
        return self.settings.per_layer("layers_block_type", [LINEAR] * self.layers, tuple(_PATTERN_LETTERS.values()))

    def _mixer(self, name: str, index: int) -> Sublayer:
        kind = self.layer_types[index]
        if kind == LINEAR:
            return self._mamba(name)
        if kind == FULL:
            return self.attention(name, index)
        return self._moe(name) if kind == MOE else self._mlp(name, self.mlp_size)

    def _mamba(self, name: str) -> Mamba2:
        settings = self.settings
        if self.activation("mamba_hidden_act") != "silu":
            raise settings.unsupported("mamba_hidden_act")
        slot = ScanSlot(
            name,
            heads=settings.size("mamba_num_heads", most=MOST_MAMBA_SIZE),
            key_heads=settings.size("n_groups", most=MOST_MAMBA_SIZE),
            key_dim=settings.size("ssm_state_size", most=MOST_MAMBA_SIZE),
            value_dim=settings.size("mamba_head_dim", most=MOST_MAMBA_SIZE),
        )
        return mamba2(
            settings,
            slot,
            width=self.hidden_size,
            taps=settings.size("conv_kernel", most=MOST_TAPS),
            epsilon=self.epsilon,
            conv_bias=settings.flag("use_conv_bias"),
            proj_bias=settings.flag("use_bias"),
        )

    def _mlp(self, name: str, size: int) -> SquaredReluMLP:
        if self.settings["mlp_hidden_act"] != "relu2":
            raise self.settings.unsupported("mlp_hidden_act")
        bias = self.settings.flag("mlp_bias")
        return SquaredReluMLP(
            up_proj=Linear(f"{name}.up_proj", self.hidden_size, size, bias),
            down_proj=Linear(f"{name}.down_proj", size, self.hidden_size, bias),
        )

    def _moe(self, name: str) -> Sublayer:
        settings = self.settings
        width = settings.size("moe_latent_size", self.hidden_size)
        experts = self._experts(name, width)
        gate = router(f"{name}.gate", self.hidden_size, experts.up.shape[0])
        shared = self._mlp(f"{name}.shared_experts", settings.size("moe_shared_expert_intermediate_size"))
        if settings.get("moe_latent_size") is None:
            return MoE(router=gate, experts=experts, shared=shared)
        bias = settings.flag("mlp_bias")
        return LatentMoE(
            router=gate,
            to_latent=Linear(f"{name}.fc1_latent_proj", self.hidden_size, width, bias),
            experts=experts,
            from_latent=Linear(f"{name}.fc2_latent_proj", width, self.hidden_size, bias),
            shared=shared,
        )

    def _experts(self, name: str, width: int) -> Experts:
        settings = self.settings
        if settings.size("topk_group", 1) < settings.size("n_group", 1):  # a row may use only some groups of experts
            raise settings.unsupported("n_group")
        count, top_k = count_and_top_k(settings, "n_routed_experts")
        inner = settings.size("moe_intermediate_size")

        def projection(part: str, shape: tuple[int, int, int]) -> Weight:
            separate = Part(f"{name}.experts.{{}}.{part}.weight", shape)
            stacked = Part(f"{name}.experts.{part}", shape)
            return Weight(f"{name}.experts.{part}.weight", shape, parts=(separate, stacked))

        return Experts(
            gate=None,
            up=projection("up_proj", (count, inner, width)),
            down=projection("down_proj", (count, width, inner)),
            routing=Routing(
                top_k,
                is_sigmoid=True,
                renormalise=settings.flag("norm_topk_prob"),
                epsilon=1e-20,
                scale=settings.number("routed_scaling_factor", 1),
            ),
            gating=Gating("relu2"),
            selection_bias=Weight(f"{name}.gate.e_score_correction_bias", (count,)),
        )


def _listed_layer_types(settings: Settings) -> list[Any]:
    """Their number is the number of layers, whatever num_hidden_layers says."""
    kinds = with_new_names(settings.get("layers_block_type"))
    pattern = settings.get("hybrid_override_pattern", "ME*-")
    if kinds is None and isinstance(pattern, str):
        kinds = [_PATTERN_LETTERS.get(letter, letter) for letter in pattern]
    if not isinstance(kinds, list):
        raise ForerunError("layers_block_type must be a list, or hybrid_override_pattern a string")
    return kinds
