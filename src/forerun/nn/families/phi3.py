"""Phi-3 and Phi-4: stacked projections, a window in every layer, and RoPE on part of each head."""

from functools import cached_property

from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention, Columns, GatedMLP, Linear
from forerun.nn.rope import FULL, SLIDING, rope_settings
from forerun.nn.settings import Settings


class Phi3(Llama):
    model_type = "phi3"
    keys = ("hidden_act",)
    defaults = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    gguf_architecture = "phi3"
    gguf_interleaves_rope = False

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        query_width = self.heads * self.head_dim
        kv_width = self.kv_heads * self.head_dim
        qkv_proj = Linear(f"{name}.qkv_proj", self.hidden_size, query_width + 2 * kv_width, self.has_qkv_bias())
        attention = super().attention(name, index)
        attention.q_proj = Columns(qkv_proj, 0, query_width)
        attention.k_proj = Columns(qkv_proj, query_width, kv_width)
        attention.v_proj = Columns(qkv_proj, query_width + kv_width, kv_width)
        return attention

    def mlp(self, name: str, size: int | None = None) -> GatedMLP:
        bias = self.settings.flag("mlp_bias")
        gate_up_proj = Linear(f"{name}.gate_up_proj", self.hidden_size, 2 * self.mlp_size, bias)
        mlp = super().mlp(name)
        mlp.gate_proj = Columns(gate_up_proj, 0, self.mlp_size)
        mlp.up_proj = Columns(gate_up_proj, self.mlp_size, self.mlp_size)
        return mlp

    @cached_property
    def layer_types(self) -> list[str]:
        """transformers ignores a list of them."""
        return [SLIDING] * self.layers

    def rope_settings(self) -> dict[str, Settings]:
        rope = rope_settings(self.settings)
        if rope["rope_type"] in ("su", "yarn"):  # LongRoPE's older names
            rope["rope_type"] = "longrope"
        return {FULL: rope, SLIDING: rope}
