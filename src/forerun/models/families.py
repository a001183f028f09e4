"""How each family of decoders differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

# Which layers have a sliding window. Under each rule but "always", a config's layer_types come first.
WindowRule = Literal["none", "always", "all", "later", "pattern", "unrotated"]

# The keys of config.json that transformers reads for every family, and that the native back end applies.
COMMON_KEYS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "tie_word_embeddings",
    "sliding_window",
    "layer_types",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "partial_rotary_factor",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
)


@dataclass(frozen=True)
class Family:
    keys: tuple[str, ...]  # that its class in transformers reads, beside COMMON_KEYS
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of settings that a config.json may leave out
    windows: WindowRule = "none"
    qkv_bias: bool = False
    head_norms: bool = False  # on queries and keys, before RoPE
    fused: bool = False  # the checkpoint stacks queries with keys and values, and the gate with its input
    gemma: bool = False  # scaled embeddings, norms after each block as well, and norm weights stored less 1
    local_rope: bool = False  # layers with a window have RoPE settings of their own


_LLAMA_KEYS = ("hidden_act", "attention_bias", "mlp_bias")
_QWEN_KEYS = ("hidden_act", "use_sliding_window", "max_window_layers")
_GEMMA_KEYS = (
    "hidden_activation",
    "attention_bias",
    "query_pre_attn_scalar",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28, "num_key_value_heads": 32}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}

FAMILIES = {
    "llama": Family(keys=_LLAMA_KEYS),
    "mistral": Family(
        keys=("hidden_act",),
        defaults={"max_position_embeddings": 2**17, "sliding_window": 4096, "num_key_value_heads": 8},
        windows="all",
    ),
    "qwen2": Family(keys=_QWEN_KEYS, defaults=_QWEN, windows="later", qkv_bias=True),
    "qwen3": Family(
        keys=(*_QWEN_KEYS, "attention_bias"), defaults={**_QWEN, "head_dim": 128}, windows="later", head_norms=True
    ),
    "phi3": Family(
        keys=("hidden_act",),
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        windows="always",
        fused=True,
    ),
    "gemma2": Family(
        keys=_GEMMA_KEYS,
        defaults={
            **_GEMMA,
            "vocab_size": 256000,
            "max_position_embeddings": 8192,
            "sliding_window_pattern": 2,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        windows="pattern",
        gemma=True,
    ),
    "gemma3_text": Family(
        keys=(*_GEMMA_KEYS, "sliding_window_pattern", "rope_local_base_freq"),
        defaults={
            **_GEMMA,
            "vocab_size": 262208,
            "max_position_embeddings": 2**17,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        windows="pattern",
        head_norms=True,
        gemma=True,
        local_rope=True,
    ),
    "smollm3": Family(
        keys=(*_LLAMA_KEYS, "use_sliding_window", "no_rope_layers", "no_rope_layer_interval"),
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "tie_word_embeddings": True,
            "rope_theta": 2e6,
            "no_rope_layer_interval": 4,
        },
        windows="unrotated",
    ),
}
