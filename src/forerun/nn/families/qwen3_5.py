"""Qwen3.5, 3.6 and 3.8: three gated delta net layers to each layer of gated attention."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from forerun.errors import ForerunError
from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention, Linear, Residual, RMSNorm, Sublayer
from forerun.nn.ops import ScanSlot
from forerun.nn.recurrent import MOST_TAPS, Conv, GatedDeltaNet, TimeStep
from forerun.nn.rope import FULL, rope_settings
from forerun.nn.settings import Settings
from forerun.nn.weights import Part, Weight

LINEAR = "linear_attention"


class Qwen3_5(Llama):
    model_type = "qwen3_5_text"
    outer_model_types: ClassVar[tuple[str, ...]] = ("qwen3_5",)
    keys: ClassVar[tuple[str, ...]] = (
        *("hidden_act", "attention_bias", "full_attention_interval", "linear_conv_kernel_dim"),
        *("linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads", "linear_num_value_heads"),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 248320,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    gguf_architecture: ClassVar[str | None] = "qwen35"
    gguf_interleaves_rope = False
    gguf_keys: ClassVar[Mapping[str, str]] = {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.time_step_rank": "linear_num_value_heads",
        "ssm.inner_size": "linear_value_width",
        "full_attention_interval": "full_attention_interval",
        "attention.recurrent_layers": "recurrent_layers",
        "rope.dimension_sections": "mrope_section",  # for images: in a text, all the sections have one position
    }
    gguf_tensors: ClassVar[Mapping[str, str]] = {
        "linear_attn.dt_bias": "ssm_dt.bias",
        "post_attention_layernorm.weight": "post_attention_norm.weight",
    }

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        heads = settings.size("linear_num_value_heads")
        settings["linear_value_head_dim"] = settings.size("linear_value_width") // heads
        settings["tiled_value_heads"] = True  # the converter reorders them
        if isinstance(recurrent := settings.get("recurrent_layers"), list):
            settings["layer_types"] = [LINEAR if is_recurrent else FULL for is_recurrent in recurrent]

    def norm(self, name: str, width: int | None = None) -> RMSNorm:
        return RMSNorm(name, width or self.hidden_size, self.epsilon, offset=1)

    def layer(self, name: str, index: int) -> list[Sublayer]:
        return [
            Residual(self.norm(f"{name}.input_layernorm"), self.mixer(name, index)),
            Residual(self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, index)),
        ]

    def mixer(self, layer: str, index: int) -> Sublayer:
        if self.layer_types[index] == LINEAR:
            return self.delta_net(f"{layer}.linear_attn")
        return self.attention(f"{layer}.self_attn", index)

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        attention = super().attention(name, index, inputs)
        attention.q_proj = self._half_of_q_proj(name, "queries", range(self.head_dim))
        attention.gate = self._half_of_q_proj(name, "gates", range(self.head_dim, 2 * self.head_dim))
        attention.q_norm = self.norm(f"{name}.q_norm", self.head_dim)
        attention.k_norm = self.norm(f"{name}.k_norm", self.head_dim)
        return attention

    def delta_net(self, name: str) -> GatedDeltaNet:
        settings = self.settings
        if self.activation() != "silu":
            raise settings.unsupported("hidden_act")
        slot = ScanSlot(
            name,
            heads=settings.size("linear_num_value_heads", most=1024),
            key_heads=settings.size("linear_num_key_heads", most=1024),
            key_dim=settings.size("linear_key_head_dim", most=1024),
            value_dim=settings.size("linear_value_head_dim", most=1024),
            is_delta=True,
            is_tiled=settings.flag("tiled_value_heads"),
        )
        if slot.heads % slot.key_heads:
            raise ForerunError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        value_width = slot.heads * slot.value_dim
        channels = 2 * slot.key_heads * slot.key_dim + value_width
        return GatedDeltaNet(
            qkv_proj=Linear(f"{name}.in_proj_qkv", self.hidden_size, channels),
            gate_proj=Linear(f"{name}.in_proj_z", self.hidden_size, value_width),
            rate_proj=Linear(f"{name}.in_proj_b", self.hidden_size, slot.heads, keeps_type=True),
            step_proj=Linear(f"{name}.in_proj_a", self.hidden_size, slot.heads, keeps_type=True),
            conv=Conv(f"{name}.conv1d", channels, settings.size("linear_conv_kernel_dim", most=MOST_TAPS)),
            time_step=TimeStep(name, slot.heads),
            norm=RMSNorm(f"{name}.norm", slot.value_dim, self.epsilon),
            out_proj=Linear(f"{name}.out_proj", value_width, self.hidden_size),
            slot=slot,
        )

    @cached_property
    def layer_types(self) -> list[str]:
        return self.settings.per_layer("layer_types", self.usual_layer_types(), (FULL, LINEAR))

    def usual_layer_types(self) -> list[str]:
        interval = self.settings.size("full_attention_interval")
        return [LINEAR if (index + 1) % interval else FULL for index in range(self.layers)]

    def rope_settings(self) -> dict[str, Settings]:
        return {FULL: rope_settings(self.settings)}

    def _half_of_q_proj(self, name: str, half: str, rows: range) -> Linear:
        """The checkpoint's q_proj has each head's queries, and then its gates."""
        linear = Linear(f"{name}.{half}", self.hidden_size, self.heads * self.head_dim)
        stored = self.heads, 2 * self.head_dim
        part = Part(f"{name}.q_proj.weight", (*stored, self.hidden_size), rows)
        linear.weight = Weight(linear.weight.name, linear.weight.shape, parts=(part,))
        if self.has_qkv_bias():
            raise self.settings.unsupported("attention_bias")
        return linear
