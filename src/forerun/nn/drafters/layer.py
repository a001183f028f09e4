"""Llama's layer, which several drafters put together in their own ways."""

from dataclasses import replace
from typing import Any

from forerun.errors import ForerunError
from forerun.nn.drafters.base import Design
from forerun.nn.families import find_family
from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention, Linear, Module, Residual
from forerun.nn.ops import Array, Ops
from forerun.nn.settings import Settings

# A drafter's config holds these among its own keys, which mean nothing to a language model or something else.
_LAYER_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "original_max_position_embeddings", "partial_rotary_factor", "rope_interleaved"),
    *("rope_theta", "rope_scaling", "rope_parameters", "no_rope_layers", "no_rope_layer_interval"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("quantization_config", "use_bidirectional_attention", "per_layer_config"),
)
# The families whose layers published drafters are known to have.
_LAYER_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
_HEAD_DIMS = (64, 32, 16)  # of a new layer: the first that divides its width


class Layers:
    """Makes a drafter's layers with the family that its config names."""

    def __init__(self, settings: Settings, window: int, has_qkv_bias: bool = False) -> None:
        self.family = _family_of(settings)
        self._window = window
        self._has_qkv_bias = has_qkv_bias  # whatever the family says
        if self.family.model_type not in _LAYER_FAMILIES or self.family.activation() != "silu":
            raise ForerunError("its layers must be like Llama's or Qwen's")

    def attention(self, index: int, inputs: int | None = None, causal: bool = True) -> Attention:
        name = f"layers.{index}.self_attn"
        attention = self.family.attention(name, index, inputs)
        window = min(attention.scoring.window or self._window, self._window)
        attention.scoring = replace(attention.scoring, window=window, causal=causal)
        if self._has_qkv_bias:
            inputs = inputs or self.family.hidden_size
            kv_width = attention.slot.heads * attention.slot.head_dim
            attention.q_proj = Linear(f"{name}.q_proj", inputs, attention.heads * attention.slot.head_dim, bias=True)
            attention.k_proj = Linear(f"{name}.k_proj", inputs, kv_width, bias=True)
            attention.v_proj = Linear(f"{name}.v_proj", inputs, kv_width, bias=True)
        return attention

    def mlp(self, index: int) -> Residual:
        name = f"layers.{index}"
        return Residual(self.family.norm(f"{name}.post_attention_layernorm"), self.family.mlp(f"{name}.mlp"))


class DecoderLayer(Module):
    """A whole layer, as in the target."""

    def __init__(self, layers: Layers, index: int, causal: bool = True) -> None:
        self.norm = layers.family.norm(f"layers.{index}.input_layernorm")
        self.attention = layers.attention(index, causal=causal)
        self.mlp = layers.mlp(index)

    def __call__(self, ops: Ops, x: Array) -> Array:
        return self.mlp(ops, x + self.attention(ops, self.norm(ops, x)))


def _family_of(settings: Settings) -> Llama:
    config = {key: settings[key] for key in _LAYER_KEYS if key in settings}
    model_type = settings.get("model_type") or "llama"
    if "sliding_attention" in str(config.get("layer_types")):
        if not config.get("sliding_window"):
            raise ForerunError("its layer_types has sliding_attention, so it needs a sliding_window")
        config["use_sliding_window"] = True
        if model_type == "llama":  # Mistral's layer is Llama's with a window
            model_type = "mistral"
            config.setdefault("num_key_value_heads", config.get("num_attention_heads"))
    elif model_type == "llama":  # SpecForge leaves the target's here, unused
        config["sliding_window"] = None
    return find_family(model_type)(config)


def with_speculators_layer(settings: Settings) -> Settings:
    """The speculators package nests the layer's settings, where the other formats have them at the top."""
    layer = settings.get("transformer_layer_config")
    if not isinstance(layer, dict):
        raise ForerunError("transformer_layer_config must be a JSON object")
    return Settings({**settings, **layer})


def new_layer_config(design: Design) -> dict[str, Any]:
    """Of a drafter with one Llama layer as wide as the target."""
    return {
        "model_type": "llama",
        "hidden_size": design.target.width,
        "vocab_size": design.target.vocabulary,
        "torch_dtype": "bfloat16",
        **llama_layer(design.target.width),
        "max_position_embeddings": design.context,
    }


def llama_layer(width: int) -> dict[str, Any]:
    """Every head has its own values, since in EAGLE-3 the token reaches the output through them alone."""
    head_dim = next((size for size in _HEAD_DIMS if width % size == 0), _HEAD_DIMS[0])
    heads = -(-width // head_dim)
    return {
        "num_hidden_layers": 1,
        "intermediate_size": -(-width * 8 // 3 // 64) * 64,  # Llama's ratio, in whole blocks
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "attention_bias": False,
        "tie_word_embeddings": False,
    }
