"""The parts of a Llama layer, which several drafters put together in their own ways."""

from forerun.errors import ForerunError
from forerun.models.config import Config, parse_config
from forerun.models.drafters.base import Arithmetic, Array, Memory, Settings, Shapes, matrix, norms

# A drafter's config holds these among its own keys, which mean nothing to a language model or something else.
_LAYER_KEYS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"),
    *("max_position_embeddings", "original_max_position_embeddings", "partial_rotary_factor", "rope_interleaved"),
    *("rope_theta", "rope_scaling", "rope_parameters", "no_rope_layers", "no_rope_layer_interval"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("quantization_config", "use_bidirectional_attention", "per_layer_config"),
)


def layer_config(settings: Settings) -> Config:
    given = {key: settings[key] for key in _LAYER_KEYS if key in settings}
    given["model_type"] = settings.get("model_type") or "llama"
    if "sliding_attention" in str(given.get("layer_types")):
        if not given.get("sliding_window"):
            raise ForerunError("its layer_types has sliding_attention, so it needs a sliding_window")
        given["use_sliding_window"] = True
        if given["model_type"] == "llama":  # Mistral's layer is Llama's with a window
            given = {"num_key_value_heads": given.get("num_attention_heads"), **given, "model_type": "mistral"}
    elif given["model_type"] == "llama":  # SpecForge leaves the target's here, unused
        given["sliding_window"] = None
    config = parse_config(given)
    ropes = {layer.rope for layer in config.attention}
    if config.family.gemma or config.family.fused or config.activation != "silu" or None in ropes or len(ropes) > 1:
        raise ForerunError("its layers must be like Llama's or Qwen's")
    return config


class Layer:
    def __init__(self, config: Config, index: int) -> None:
        self._config, self._index, self.name = config, index, f"layers.{index}"

    def attention_shapes(self, inputs: int, biased: bool = False) -> Shapes:
        config, name = self._config, f"{self.name}.self_attn"
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
        biased = biased or config.attention_bias or config.family.qkv_bias
        return {
            **matrix(f"{name}.q_proj", queries, inputs, biased),
            **matrix(f"{name}.k_proj", keys, inputs, biased),
            **matrix(f"{name}.v_proj", keys, inputs, biased),
            **matrix(f"{name}.o_proj", config.hidden_size, queries, config.attention_bias),
            **(norms(config.head_dim, f"{name}.q_norm", f"{name}.k_norm") if config.family.head_norms else {}),
        }

    def mlp_shapes(self, outputs: int = 0) -> Shapes:
        config = self._config
        return {
            **self.norm_shapes("post_attention_layernorm"),
            **gated_shapes(f"{self.name}.mlp", config, outputs or config.hidden_size),
        }

    def norm_shapes(self, name: str = "input_layernorm") -> Shapes:
        return norms(self._config.hidden_size, f"{self.name}.{name}")

    def norm(self, a: Arithmetic, rows: Array, name: str = "input_layernorm") -> Array:
        return a.norm(rows, f"{self.name}.{name}", self._config.norm_epsilon)

    def remember(self, a: Arithmetic, memory: Memory, rows: Array) -> None:
        memory.remember(self._index, self._project(a, rows, "k"), self._project(a, rows, "v"))

    def attend(self, a: Arithmetic, memory: Memory, rows: Array, mutual: bool = False) -> Array:
        queries, keys, values = (self._project(a, rows, which) for which in "qkv")
        return a.linear(memory.attend(self._index, queries, keys, values, mutual), f"{self.name}.self_attn.o_proj")

    def mlp(self, a: Arithmetic, rows: Array) -> Array:
        normed = self.norm(a, rows, "post_attention_layernorm")
        return gated(a, f"{self.name}.mlp", normed, normed)

    def _project(self, a: Arithmetic, rows: Array, which: str) -> Array:
        name = f"{self.name}.self_attn.{which}"
        heads = a.linear(rows, f"{name}_proj")
        is_normed = self._config.family.head_norms and which != "v"
        return a.norm(heads, f"{name}_norm", self._config.norm_epsilon) if is_normed else heads


def gated_shapes(name: str, config: Config, outputs: int) -> Shapes:
    return {
        **matrix(f"{name}.gate_proj", config.mlp_size, config.hidden_size, config.mlp_bias),
        **matrix(f"{name}.up_proj", config.mlp_size, config.hidden_size, config.mlp_bias),
        **matrix(f"{name}.down_proj", outputs, config.mlp_size, config.mlp_bias),
    }


def gated(a: Arithmetic, name: str, gates: Array, rows: Array) -> Array:
    inner = a.silu(a.linear(gates, f"{name}.gate_proj")) * a.linear(rows, f"{name}.up_proj")
    return a.linear(inner, f"{name}.down_proj")
