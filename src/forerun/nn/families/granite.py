"""Granite 3: Llama with multipliers on the embeddings, scores, residuals and logits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from forerun.errors import ForerunError, check_number
from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention, Embedding, Head, Residual, Sublayer
from forerun.nn.settings import Settings


class Granite(Llama):
    model_type = "granite"
    keys: ClassVar[tuple[str, ...]] = (
        *Llama.keys,
        "embedding_multiplier",
        "attention_multiplier",
        "residual_multiplier",
        "logits_scaling",
    )
    gguf_architecture = "granite"
    gguf_keys = {
        "embedding_scale": "embedding_multiplier",
        "attention.scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    }

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        if not header.get("rope.scaling.finetuned", True):  # to llama.cpp, a Granite without RoPE
            raise ForerunError("rope.scaling.finetuned is false, which is not supported: choose another model")
        settings.setdefault("attention_multiplier", settings["head_dim"] ** -0.5)

    def embedding(self) -> Embedding:
        embedding = super().embedding()
        embedding.scale = self._multiplier("embedding_multiplier")
        return embedding

    def head(self) -> Head:
        head = super().head()
        head.scale = 1 / self._multiplier("logits_scaling")
        return head

    def layer(self, name: str, index: int) -> list[Sublayer]:
        scale = self._multiplier("residual_multiplier")
        return [
            Residual(self.norm(f"{name}.input_layernorm"), self.attention(f"{name}.self_attn", index), scale=scale),
            Residual(self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, index), scale=scale),
        ]

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        attention = super().attention(name, index, inputs)
        attention.scoring = replace(attention.scoring, scale=self._multiplier("attention_multiplier"))
        return attention

    def _multiplier(self, key: str) -> float:
        return check_number(key, self.settings.get(key, 1), 1e-6, 1e6)
