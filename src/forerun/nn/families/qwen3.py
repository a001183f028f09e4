"""Qwen3: a norm on each head of the queries and keys."""

from typing import ClassVar

from forerun.nn.families.qwen2 import Qwen
from forerun.nn.layers import Attention


class Qwen3(Qwen):
    model_type = "qwen3"
    keys: ClassVar[tuple[str, ...]] = (*Qwen.keys, "attention_bias")
    defaults = {**Qwen.defaults, "head_dim": 128}
    gguf_architecture = "qwen3"

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        attention = super().attention(name, index, inputs)
        attention.q_norm = self.norm(f"{name}.q_norm", self.head_dim)
        attention.k_norm = self.norm(f"{name}.k_norm", self.head_dim)
        return attention
