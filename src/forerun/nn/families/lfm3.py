"""LFM3: LFM2 with windows in some layers, a gate on each head of attention, and a norm after each sublayer."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError
from forerun.nn.families.hybrid import has_tensor
from forerun.nn.families.lfm2 import CONV, LFM_KEYS, Lfm2
from forerun.nn.layers import Attention, Linear, Residual, Sublayer
from forerun.nn.rope import FULL, SLIDING, as_object, completed
from forerun.nn.settings import Settings

_USUAL_ROPES = {FULL: {"rope_theta": 1e6, "partial_rotary_factor": 0.5}, SLIDING: {"rope_theta": 1e4}}


class Lfm3(Lfm2):
    model_type = "lfm3"
    outer_model_types = ("lfm3_vl",)
    keys = (*LFM_KEYS, "use_sandwich_norm", "use_attention_gate", "attention_bias")
    defaults = {
        **Lfm2.defaults,
        "vocab_size": 128000,
        "intermediate_size": 7680,
        "block_auto_adjust_ff_dim": False,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "sliding_window": 256,
        "conv_L_cache": 7,
        "use_sandwich_norm": True,
        "use_attention_gate": True,
    }
    gguf_architecture = "lfm3"
    gguf_keys = {**Lfm2.gguf_keys, "rope.freq_base_swa": "sliding_rope_theta"}
    gguf_tensors = {
        **Lfm2.gguf_tensors,
        "model.embedding_norm.weight": "output_norm.weight",
        "self_attn.gate_proj.weight": "attn_gate.weight",
        "self_attn.q_norm.weight": "attn_q_norm.weight",
        "self_attn.k_norm.weight": "attn_k_norm.weight",
        "post_operator_norm.weight": "post_attention_norm.weight",
        "post_ffn_norm.weight": "post_ffw_norm.weight",
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({**config, "norm_eps": config["rms_norm_eps"]} if "rms_norm_eps" in config else config)

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        if "layer_types" not in settings or "sliding_rope_theta" not in settings:
            raise ForerunError(
                "it lacks lfm3.rope.freq_base_swa or a list in lfm3.attention.sliding_window_pattern: "
                "choose a file that llama.cpp converted"
            )
        super().settings_from_gguf(settings, header)
        if settings["partial_rotary_factor"] != 1:  # the file has a table of factors for that
            raise ForerunError("lfm3.rope.dimension_count must be the size of a head: choose another file")
        settings["rope_parameters"] = {
            FULL: settings.pop("rope_scaling"),
            SLIDING: {"rope_theta": settings["sliding_rope_theta"]},
        }
        settings["use_sandwich_norm"] = has_tensor(settings, "post_ffw_norm.weight")
        settings["use_attention_gate"] = has_tensor(settings, "attn_gate.weight")

    def tensor_name(self, stored: str) -> str | None:
        """transformers has a name of its own for the gate."""
        return stored.replace(".self_attn.g_proj.", ".self_attn.gate_proj.")

    def layer(self, name: str, index: int) -> list[Sublayer]:
        if not self.settings.flag("use_sandwich_norm"):
            return super().layer(name, index)
        norm = self.norm
        return [
            Residual(norm(f"{name}.operator_norm"), self.mixer(name, index), norm(f"{name}.post_operator_norm")),
            Residual(norm(f"{name}.ffn_norm"), self.feed_forward(name, index), norm(f"{name}.post_ffn_norm")),
        ]

    def normed_attention(self, name: str, index: int) -> Attention:
        attention = self.attention(name, index)
        attention.q_norm = self.norm(f"{name}.q_norm", self.head_dim)
        attention.k_norm = self.norm(f"{name}.k_norm", self.head_dim)
        if self.settings.flag("use_attention_gate"):
            attention.gate = Linear(f"{name}.gate_proj", self.hidden_size, self.heads, keeps_type=True)
        return attention

    def usual_layer_type(self, index: int) -> str:
        if index % 2 or index == 0:
            return CONV
        return FULL if index % 4 else SLIDING

    def rope_settings(self) -> dict[str, Settings]:
        settings = self.settings
        if settings.get("rope_scaling"):
            raise settings.unsupported("rope_scaling")
        parameters = as_object("rope_parameters", settings.get("rope_parameters")) or _USUAL_ROPES
        if parameters.keys() - {FULL, SLIDING}:
            raise settings.unsupported("rope_parameters")
        ropes = {kind: completed(as_object(kind, parameters.get(kind)), settings) for kind in (FULL, SLIDING)}
        # Published configs call it "default". Liquid AI's converter then turns only the fastest pairs, as here, while
        # transformers ignores partial_rotary_factor.
        if ropes[FULL]["rope_type"] == "default":
            ropes[FULL].update(rope_type="proportional", factor=1)
        for rope in ropes.values():
            if rope["rope_type"] != "proportional" and rope["partial_rotary_factor"] not in (None, 1):
                raise rope.unsupported("partial_rotary_factor")
            if not rope.get("truncate", True):  # transformers reads it from another place
                raise rope.unsupported("truncate")
        return ropes
