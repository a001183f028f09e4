"""Gemma 2: scaled embeddings, a norm before and after each sublayer, alternating windows, and capped scores."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention, Embedding, Head, Residual, RMSNorm, Sublayer
from forerun.nn.ops import Activation
from forerun.nn.settings import Settings


class Gemma2(Llama):
    model_type = "gemma2"
    keys: ClassVar[tuple[str, ...]] = (
        *("hidden_activation", "attention_bias", "query_pre_attn_scalar"),
        *("attn_logit_softcapping", "final_logit_softcapping"),
    )
    defaults = {
        "vocab_size": 256000,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "sliding_window_pattern": 2,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    gguf_architecture = "gemma2"
    gguf_interleaves_rope = False
    layers_of_27b: ClassVar[int] = 46

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        # The 27B model scales its scores differently, which the file does not say.
        is_27b = settings["num_hidden_layers"] == cls.layers_of_27b
        width_per_head = settings["hidden_size"] // settings["num_attention_heads"]
        settings["query_pre_attn_scalar"] = width_per_head if is_27b else settings["head_dim"]

    def embedding(self) -> Embedding:
        embedding = super().embedding()
        embedding.scale = self.hidden_size**0.5
        return embedding

    def head(self) -> Head:
        head = super().head()
        head.cap = self.settings.number("final_logit_softcapping", 0)
        return head

    def norm(self, name: str, width: int | None = None) -> RMSNorm:
        return RMSNorm(name, width or self.hidden_size, self.epsilon, offset=1)

    def layer(self, name: str, index: int) -> list[Sublayer]:
        attention = self.attention(f"{name}.self_attn", index)
        mlp = self.mlp(f"{name}.mlp")
        return [
            Residual(self.norm(f"{name}.input_layernorm"), attention, self.norm(f"{name}.post_attention_layernorm")),
            Residual(
                self.norm(f"{name}.pre_feedforward_layernorm"), mlp, self.norm(f"{name}.post_feedforward_layernorm")
            ),
        ]

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        attention = super().attention(name, index, inputs)
        scale = self.settings.number("query_pre_attn_scalar", self.head_dim) ** -0.5
        cap = self.settings.number("attn_logit_softcapping", 0)
        attention.scoring = replace(attention.scoring, scale=scale, cap=cap)
        return attention

    def activation(self, key: str = "hidden_activation") -> Activation:
        return super().activation(key)

    def slides(self, index: int) -> bool:
        return (index + 1) % self.settings.size("sliding_window_pattern", most=4096) != 0
