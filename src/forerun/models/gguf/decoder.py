"""A GGUF model's settings and tensors, under the names that transformers gives them.

Each key under the architecture's name is applied, known to change nothing, or refused.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from forerun.errors import ForerunError, check_integer
from forerun.models.config import Config
from forerun.models.rope import FULL, SLIDING
from forerun.models.tensor_names import by_name
from forerun.models.tensors import FLOAT_BYTES, Tensor

_FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "phi3", "gemma2", "smollm3")} | {
    "gemma3": "gemma3_text"
}
_PAIRED = ("llama", "smollm3")  # their queries and keys are reordered so that neighbours turn together

_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.sliding_window_pattern": "sliding_window_pattern",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_ROPE_SETTINGS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_OTHER_APPLIED = {"rope.dimension_count", "rope.scaling.type", "rope.scaling.factor", "rope.scale_linear"}
_HARMLESS = re.compile(
    r"""
      vocab_size | attention\.value_length        # the tensors' shapes say the same
    | rope\.scaling\.finetuned
    | rope\.scaling\.yarn_(attn|ext)_factor       # converters write these three, and llama.cpp reads them
    | attention\.layer_norm_epsilon               # only for other architectures
    | (mm|vision)\..+                             # of a model of images
    """,
    re.VERBOSE,
)
# Features that are not implemented, and the value with which each is off.
_OFF = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "nextn_predict_layers": 0,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
}
_REQUIRED = ("context_length", "attention.layer_norm_rms_epsilon")  # no default would suit every model
_WINDOWED = ("llama", "phi3", "gemma2", "gemma3")  # the others' files do not say which layers have the window
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # its scores are scaled differently, which the file does not say

_ROPE_FACTORS, _SHORT_FACTORS, _LONG_FACTORS = (
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
)
_VISION_TENSORS = ("v.", "mm.")
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INNER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def as_config(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    architecture = str(metadata.get("general.architecture"))
    if architecture not in _FAMILIES:
        raise ForerunError(
            f"the architecture {architecture!r:.60} is not supported: choose from {', '.join(_FAMILIES)}"
        )
    if "token_embd.weight" not in tensors:
        raise ForerunError("it has no embeddings, so it is not a whole model")
    header = {key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{architecture}.")}
    _check_keys(architecture, header, has_longrope=_SHORT_FACTORS in tensors)
    raw = {ours: header[theirs] for theirs, ours in _SETTINGS.items() if theirs in header}
    raw |= {
        "model_type": "mistral" if architecture == "llama" and raw.get("sliding_window") else _FAMILIES[architecture],
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }
    layers = check_integer("block_count", raw.get("num_hidden_layers"), 1, 4096)
    heads = check_integer("attention.head_count", raw.get("num_attention_heads"), 1)
    plain_size = check_integer("embedding_length", raw.get("hidden_size"), heads) // heads
    head_dim = check_integer("attention.key_length", raw.setdefault("head_dim", plain_size), 2)
    raw.setdefault("num_key_value_heads", heads)
    raw["query_pre_attn_scalar"] = plain_size if layers == _GEMMA_27B_LAYERS.get(architecture) else head_dim

    if architecture not in _WINDOWED or (architecture == "gemma3" and "sliding_window" not in raw):
        raw["sliding_window"] = None
    pattern = raw.get("sliding_window_pattern")
    if pattern == 0:  # to llama.cpp, every layer
        pattern = [True] * layers
    if isinstance(pattern, list):
        del raw["sliding_window_pattern"]
        if raw.get("sliding_window") or architecture == "gemma2":
            raw["layer_types"] = [SLIDING if slides else FULL for slides in pattern]

    raw.setdefault("rope_theta", 10000.0)
    rotated = check_integer("rope.dimension_count", header.get("rope.dimension_count", head_dim), 1)
    raw["partial_rotary_factor"] = rotated / head_dim
    raw["rope_scaling"] = _rope_scaling(header, tensors)
    raw["original_max_position_embeddings"] = raw["rope_scaling"].get("original_max_position_embeddings")
    return raw


def renamed(metadata: Mapping[str, Any], tensors: Mapping[str, Tensor], config: Config) -> dict[str, Tensor]:
    """A tensor that has no name in transformers keeps its own, and is refused later."""
    inner = dict(_INNER)
    if config.family.gemma:
        inner["ffn_norm"] = "pre_feedforward_layernorm"
    if config.family.fused:
        inner["ffn_up"] = "mlp.gate_up_proj"
    paired_rows = config.head_dim if metadata["general.architecture"] in _PAIRED else 0
    named = []
    for name, tensor in _unfused(tensors, config):
        if name in (_ROPE_FACTORS, _SHORT_FACTORS, _LONG_FACTORS) or name.startswith(_VISION_TENSORS):
            continue
        stem, _, kind = name.rpartition(".")
        if (found := re.fullmatch(r"blk\.(\d+)\.(\w+)", stem)) and found[2] in inner:
            reordered = replace(tensor, paired_rows=paired_rows if found[2] in ("attn_q", "attn_k") else 0)
            named.append((f"model.layers.{found[1]}.{inner[found[2]]}.{kind}", reordered))
        else:
            named.append((f"{_OUTER.get(stem, stem)}.{kind}", tensor))
    return by_name(named)


def _check_keys(architecture: str, header: Mapping[str, Any], has_longrope: bool) -> None:
    applied = {*_SETTINGS, *_ROPE_SETTINGS, *_OTHER_APPLIED}
    off = dict(_OFF)
    if has_longrope:
        applied.add("rope.scaling.attn_factor")
    if architecture != "gemma3":  # only Gemma 3 has a second RoPE, for its windows
        applied.remove("rope.freq_base_swa")
        off["rope.freq_base_swa"] = header.get("rope.freq_base", 10000)
    for key, value in header.items():
        if not (key in applied or _HARMLESS.fullmatch(key) or (key in off and value == off[key])):
            name = f"{architecture}.{key}" if key.isprintable() else repr(key)
            raise ForerunError(f"{name:.100} is not supported (it is {value!r:.40}): choose a model without it")
    for key in (*_REQUIRED, "rope.freq_base") if architecture == "gemma3" else _REQUIRED:
        if key not in header:
            raise ForerunError(f"it lacks the key {architecture}.{key}: choose a file that llama.cpp converted")


def _rope_scaling(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """As in llama.cpp, a factor without a type is linear, and a type without a factor does nothing."""
    kind = header.get("rope.scaling.type", "linear")
    factor = header.get("rope.scaling.factor", header.get("rope.scale_linear", 0))
    is_scaled = kind != "none" and factor not in (0, 1)
    rope = {ours: header[theirs] for theirs, ours in _ROPE_SETTINGS.items() if theirs in header}
    tables = [name for name in (_ROPE_FACTORS, _SHORT_FACTORS) if name in tensors]
    if len(tables) + is_scaled > 1:
        raise ForerunError(f"{tables[0]} beside a second RoPE scaling is not supported: choose a model without it")
    if _LONG_FACTORS in tensors and _SHORT_FACTORS not in tensors:
        raise ForerunError(f"it has {_LONG_FACTORS} and lacks {_SHORT_FACTORS}: choose another file")
    if not tables:
        if kind not in ("none", "linear", "yarn"):
            raise ForerunError(f"rope.scaling.type {kind!r:.40} is not supported: choose a model without it")
        return rope | {"rope_type": kind, "factor": factor} if is_scaled else {}
    table = tensors[tables[0]]
    if len(table.shape) != 1 or table.dtype not in FLOAT_BYTES:
        raise ForerunError(f"{tables[0]} must be a vector of floats: choose another file")
    rope["short_factor"] = table.read_floats().tolist()
    if tables[0] == _ROPE_FACTORS:
        return rope | {"rope_type": "factors"}
    return rope | {"rope_type": "longrope", "attention_factor": header.get("rope.scaling.attn_factor", 1)}


def _unfused(tensors: Mapping[str, Tensor], config: Config) -> Iterator[tuple[str, Tensor]]:
    """Takes apart the queries, keys and values that llama.cpp's converter stacks under --fuse-qkv."""
    queries = config.heads * config.head_dim
    keys = config.kv_heads * config.head_dim
    for name, tensor in tensors.items():
        is_stacked = ".attn_qkv." in name and tensor.shape[0] == queries + 2 * keys
        if config.family.fused or not is_stacked or (len(tensor.shape) == 1 and tensor.dtype not in FLOAT_BYTES):
            yield name, tensor
            continue
        offset = tensor.offset
        for part, rows in (("attn_q", queries), ("attn_k", keys), ("attn_v", keys)):
            size = rows * tensor.row_bytes
            shape = (rows, *tensor.shape[1:])
            yield name.replace("attn_qkv", part), replace(tensor, offset=offset, shape=shape, size=size)
            offset += size
