"""Gemma 3's text model: Gemma 2 with norms on queries and keys in place of caps, and a second RoPE for its windows."""

from collections.abc import Mapping
from typing import Any

from forerun.errors import ForerunError, UnsupportedError
from forerun.nn.families.gemma2 import Gemma2
from forerun.nn.layers import Attention
from forerun.nn.rope import FULL, LONGEST_CONTEXT, SLIDING, as_object, completed, scaled_context
from forerun.nn.settings import Settings


class Gemma3(Gemma2):
    model_type = "gemma3_text"
    outer_model_types = ("gemma3",)
    keys = (*Gemma2.keys, "sliding_window_pattern", "rope_local_base_freq")
    defaults = {
        **Gemma2.defaults,
        "vocab_size": 262208,
        "max_position_embeddings": 2**17,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    gguf_architecture = "gemma3"
    gguf_keys = {"rope.freq_base_swa": "rope_local_base_freq"}
    layers_of_27b = 62

    @classmethod
    def text_config(cls, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """The outer model does not cap its logits."""
        text = super().text_config(config)
        return config if text is config else {**text, "final_logit_softcapping": None}

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        if "rope.freq_base" not in header:  # no default would suit every model
            raise ForerunError("it lacks the key gemma3.rope.freq_base: choose a file that llama.cpp converted")
        super().settings_from_gguf(settings, header)
        if not settings.setdefault("sliding_window", None):
            settings.pop("layer_types", None)

    def context(self) -> int:
        context = scaled_context(self.rope_settings()[FULL], self.stated_context, is_stated_after_scaling=True)
        return min(context, LONGEST_CONTEXT)

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        if self.settings.get("attn_logit_softcapping"):
            raise self.settings.unsupported("attn_logit_softcapping")
        attention = super().attention(name, index, inputs)
        attention.q_norm = self.norm(f"{name}.q_norm", self.head_dim)
        attention.k_norm = self.norm(f"{name}.k_norm", self.head_dim)
        return attention

    def rope_settings(self) -> dict[str, Settings]:
        settings = self.settings
        parameters = as_object("rope_parameters", settings.get("rope_parameters"))
        if outside := parameters.keys() - {FULL, SLIDING}:
            raise UnsupportedError(
                f"{min(outside)!r:.60} outside {FULL} and {SLIDING} in rope_parameters is not supported: "
                "move it into one"
            )
        full = as_object(FULL, parameters.get(FULL)) if parameters else {"rope_type": "default"}
        sliding = as_object(SLIDING, parameters.get(SLIDING))
        ropes = {
            FULL: completed(full | as_object("rope_scaling", settings.get("rope_scaling")), settings),
            SLIDING: completed(sliding, {**settings, "rope_theta": settings["rope_local_base_freq"]}),
        }
        for rope in ropes.values():
            if rope["partial_rotary_factor"] not in (None, 1):
                raise rope.unsupported("partial_rotary_factor")
            if not rope.get("truncate", True):  # transformers reads it from another place
                raise rope.unsupported("truncate")
        return ropes
