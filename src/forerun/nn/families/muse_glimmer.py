"""Muse Glimmer: gated attention, in which three layers with a window and RoPE come before each that has neither."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from forerun.errors import ForerunError, check_number
from forerun.nn.decoder import EMBEDDINGS
from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention, Embedding, Head, Linear, Residual, RMSNorm, Sublayer, WeightlessNorm
from forerun.nn.ops import Activation, Array, Ops
from forerun.nn.rope import FULL, SLIDING
from forerun.nn.settings import Settings

_PERIOD = 4


class NormedEmbedding(Embedding):
    def __init__(self, name: str, vocab_size: int, width: int, epsilon: float) -> None:
        super().__init__(name, vocab_size, width)
        self.norm = WeightlessNorm(width, epsilon)

    def __call__(self, ops: Ops) -> Array:
        return self.norm(ops, super().__call__(ops))


class MuseGlimmer(Llama):
    model_type = "muse_glimmer_text"
    outer_model_types = ("muse_glimmer",)
    keys = (
        *("hidden_activation", "attention_bias", "layer_rope_theta", "qk_scale_factor", "post_norm_eps"),
        *("output_multiplier", "final_logit_softcapping"),
    )
    defaults = {
        "vocab_size": 202048,
        "hidden_size": 6656,
        "intermediate_size": 19968,
        "num_hidden_layers": 52,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 2**17,
        "sliding_window": 2048,
        "rms_norm_eps": 1e-5,
        "post_norm_eps": 1e-8,
        "qk_scale_factor": 3.87,
        "output_multiplier": 26**-0.5,
        "final_logit_softcapping": 20.0,
    }
    gguf_architecture = "muse-glimmer"
    gguf_keys = {"logit_scale": "output_multiplier"}
    gguf_tensors = {
        "self_attn.gate_proj.weight": "attn_gate.weight",
        "self_attn.q_norm.weight": "attn_q_norm.weight",
        "self_attn.k_norm.weight": "attn_k_norm.weight",
        "post_attention_layernorm.weight": "post_attention_norm.weight",
        "pre_feedforward_layernorm.weight": "ffn_norm.weight",
        "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
    }

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        for key in ("attention.sliding_window", "logit_scale"):
            if key not in header:
                raise ForerunError(f"it lacks the key muse-glimmer.{key}: choose a file that llama.cpp converted")
        if settings.get("attn_logit_softcapping"):
            raise settings.unsupported("attn_logit_softcapping")
        if "layer_types" not in settings:
            period = settings.size("sliding_window_pattern", _PERIOD)
            layers = range(settings["num_hidden_layers"])
            settings["layer_types"] = [SLIDING if (index + 1) % period else FULL for index in layers]
        settings["layer_rope_theta"] = [
            settings["rope_theta"] if kind == SLIDING else 0 for kind in settings["layer_types"]
        ]
        settings.setdefault("final_logit_softcapping", None)
        settings["has_qk_norm_weights"] = True

    def embedding(self) -> Embedding:
        return NormedEmbedding(EMBEDDINGS, self.vocab_size, self.hidden_size, self.epsilon)

    def head(self) -> Head:
        head = super().head()
        head.scale = self._factor("output_multiplier")
        head.cap = self.settings.number("final_logit_softcapping", 0)
        return head

    def layer(self, name: str, index: int) -> list[Sublayer]:
        post_epsilon = check_number("post_norm_eps", self.settings["post_norm_eps"], 0, 1)

        def between_norms(before: str, body: Sublayer, after: str) -> Residual:
            norm = RMSNorm(f"{name}.{before}", self.hidden_size, self.epsilon, offset=1)
            return Residual(norm, body, RMSNorm(f"{name}.{after}", self.hidden_size, post_epsilon, offset=1))

        return [
            between_norms("input_layernorm", self.attention(f"{name}.self_attn", index), "post_attention_layernorm"),
            between_norms("pre_feedforward_layernorm", self.mlp(f"{name}.mlp"), "post_feedforward_layernorm"),
        ]

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        attention = super().attention(name, index, inputs)
        attention.gate = Linear(f"{name}.gate_proj", inputs or self.hidden_size, self.heads * self.head_dim)
        if not self.has_rope[index]:
            attention.rope = None
        if self.settings.flag("has_qk_norm_weights"):
            # llama.cpp's converter fills these with qk_scale_factor and with 1, so their order does not matter.
            attention.q_norm = self.norm(f"{name}.q_norm", self.head_dim)
            attention.k_norm = self.norm(f"{name}.k_norm", self.head_dim)
        else:
            attention.q_norm = attention.k_norm = WeightlessNorm(self.head_dim, self.epsilon)
            scale = attention.scoring.scale * self._factor("qk_scale_factor")
            attention.scoring = replace(attention.scoring, scale=scale)
        return attention

    def activation(self, key: str = "hidden_activation") -> Activation:
        return super().activation(key)

    def slides(self, index: int) -> bool:
        """The pattern counts back from the last layer."""
        return (self.layers - 1 - index) % _PERIOD != 0

    @cached_property
    def has_rope(self) -> list[bool]:
        """For each layer. transformers asks of layer_rope_theta only whether a value is 0."""
        bases = self.settings.get("layer_rope_theta")
        if bases is None:
            return [self.slides(index) for index in range(self.layers)]
        if not isinstance(bases, list) or len(bases) < self.layers:
            raise ForerunError("layer_rope_theta must be a list with a number for each layer")
        return [bool(base) for base in bases]

    def _factor(self, key: str) -> float:
        return check_number(key, self.settings[key], 1e-6, 1e6)
