"""A decoder's shape, from its config.json.

A config means what it means to transformers. A key that transformers reads for the family is applied here, or raises
UnsupportedError, which sends the model to PyTorch. Any other key changes nothing there, and so is ignored here.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from forerun.errors import ForerunError, UnsupportedError, check_integer, check_number
from forerun.models.families import COMMON_KEYS, FAMILIES, Family
from forerun.models.rope import FULL, SLIDING, Rope, parse_rope, rope_settings, scaled_context

# Keys that change how a model of any family runs, and that the native back end does not implement.
PYTORCH_KEYS = (
    "quantization_config",
    "per_layer_config",
    "configuration_files",
    "is_encoder_decoder",
    "attention_chunk_size",
    "kv_sharing_modes",
    "rope_interleaved",
    "use_bidirectional_attention",
)
LONGEST_CONTEXT = 2**23  # positions are exact in float32
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


class LayerAttention(NamedTuple):
    rope: Rope | None
    window: int  # how many tokens each one sees, itself included; 0 is all


@dataclass(frozen=True)
class Config:
    family: Family
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    norm_epsilon: float
    activation: str
    attention: tuple[LayerAttention, ...]
    attention_scale: float
    attention_cap: float  # scores, and then logits, are squashed to within these; 0 is not at all
    logit_cap: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool  # unless the checkpoint has a head that differs

    @property
    def layers(self) -> int:
        return len(self.attention)


def check_causal(given: Mapping[str, Any]) -> None:
    """No back end can generate from a model whose tokens see later ones, such as a model for embeddings."""
    for settings in (given, given.get("text_config")):
        if not isinstance(settings, Mapping):
            continue
        if not settings.get("is_causal", True):
            raise ForerunError("is_causal is false, so the model cannot generate text: choose a causal model")
        if settings.get("use_bidirectional_attention") in (True, "all"):
            raise ForerunError(
                "use_bidirectional_attention is set, so the model cannot generate text: choose a causal model"
            )


def parse_model_config(given: Mapping[str, Any]) -> Config:
    """From a model's config.json, which may hold keys of other families and of other programs."""
    if given.get("model_type") == "gemma3" and isinstance(given.get("text_config"), dict):
        given = _gemma3_text_side(given)
    read = {*COMMON_KEYS, *PYTORCH_KEYS, *_family_of(given).keys}
    return parse_config({key: value for key, value in given.items() if key in read})


def parse_config(given: Mapping[str, Any]) -> Config:
    """From settings under transformers' names. Raises UnsupportedError for those that need PyTorch."""
    family = _family_of(given)
    raw = {**family.defaults, **given}
    for key in PYTORCH_KEYS:
        if raw.get(key):
            raise _unsupported(raw, key)
    if family.windows == "none" and raw.get("sliding_window"):
        raise _unsupported(raw, "sliding_window")
    if raw["model_type"] == "gemma3_text" and raw.get("attn_logit_softcapping"):
        raise _unsupported(raw, "attn_logit_softcapping")
    key = "hidden_activation" if family.gemma else "hidden_act"
    if (activation := _ACTIVATIONS.get(str(raw.get(key) or family.defaults.get(key, "silu")))) is None:
        raise _unsupported(raw, key)

    hidden_size = _size(raw, "hidden_size", 2**20)
    heads = _size(raw, "num_attention_heads", 1024)
    kv_heads = _size(raw, "num_key_value_heads", 1024, heads)
    head_dim = _size(raw, "head_dim", 4096, hidden_size // heads)
    if heads % kv_heads or head_dim % 2:
        raise ForerunError("num_attention_heads must be a multiple of num_key_value_heads, and head_dim must be even")

    stated_context = _size(raw, "max_position_embeddings", 2**31, 2048)
    settings = rope_settings(raw, family.local_rope)
    for rope in settings.values():
        if rope["partial_rotary_factor"] not in (None, 1) and raw["model_type"] != "phi3":
            raise _unsupported(rope, "partial_rotary_factor")
        if family.local_rope and not rope.get("truncate", True):  # transformers reads it from another place
            raise _unsupported(rope, "truncate")
    ropes = {kind: parse_rope(rope, head_dim, stated_context) for kind, rope in settings.items()}

    def gemma_number(key: str, otherwise: float) -> float:
        return check_number(key, raw[key], 1e-3, 1e9) if family.gemma and raw.get(key) else otherwise

    return Config(
        family=family,
        vocab_size=_size(raw, "vocab_size", 2**24),
        hidden_size=hidden_size,
        mlp_size=_size(raw, "intermediate_size", 2**22),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=min(scaled_context(settings[FULL], stated_context, family.local_rope), LONGEST_CONTEXT),
        norm_epsilon=check_number("rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0, 1),
        activation=activation,
        attention=_layer_attention(raw, family, ropes),
        attention_scale=gemma_number("query_pre_attn_scalar", head_dim) ** -0.5,
        attention_cap=gemma_number("attn_logit_softcapping", 0),
        logit_cap=gemma_number("final_logit_softcapping", 0),
        attention_bias=_flag(raw, "attention_bias") and not family.qkv_bias,
        mlp_bias=_flag(raw, "mlp_bias"),
        tied_embeddings=_flag(raw, "tie_word_embeddings"),
    )


def _family_of(given: Mapping[str, Any]) -> Family:
    if (family := FAMILIES.get(str(given.get("model_type")))) is None:
        raise UnsupportedError(
            f"the architecture {given.get('model_type')!r:.60} is not supported: choose from {', '.join(FAMILIES)}"
        )
    return family


def _gemma3_text_side(given: Mapping[str, Any]) -> dict[str, Any]:
    """The head belongs to the outer model, which ties it by its own setting and does not cap its logits."""
    return {
        **given["text_config"],
        **{key: given[key] for key in PYTORCH_KEYS if given.get(key)},
        "model_type": "gemma3_text",
        "tie_word_embeddings": given.get("tie_word_embeddings", True),
        "final_logit_softcapping": None,
    }


def _unsupported(raw: Mapping[str, Any], key: str) -> UnsupportedError:
    return UnsupportedError(f"{key} = {raw[key]!r:.60} is not supported: choose a model without it")


def _size(raw: Mapping[str, Any], key: str, most: int, default: int | None = None) -> int:
    return check_integer(key, default if raw.get(key) is None else raw[key], 1, most)


def _flag(raw: Mapping[str, Any], key: str) -> bool:
    if raw.get(key) not in (None, False, True):
        raise ForerunError(f"{key} must be true or false, not {raw[key]!r:.60}")
    return bool(raw.get(key))


def _per_layer(raw: Mapping[str, Any], key: str, default: list[Any], allowed: tuple[object, ...]) -> list[Any]:
    values = raw.get(key) or default
    if not isinstance(values, list) or len(values) < len(default) or any(value not in allowed for value in values):
        raise _unsupported(raw, key)
    return values[: len(default)]


def _layer_attention(raw: Mapping[str, Any], family: Family, ropes: Mapping[str, Rope]) -> tuple[LayerAttention, ...]:
    layers = range(_size(raw, "num_hidden_layers", 4096))
    uses_rope = [True] * len(layers)
    if family.windows == "unrotated":
        interval = _size(raw, "no_rope_layer_interval", 4096, 4)
        uses_rope = _per_layer(raw, "no_rope_layers", [(layer + 1) % interval > 0 for layer in layers], (0, 1))

    window = min(_size(raw, "sliding_window", 2**31), LONGEST_CONTEXT) if raw.get("sliding_window") else 0
    if family.windows == "later" and not _flag(raw, "use_sliding_window"):
        window = 0
    match family.windows if window else "none":
        case "pattern":
            period = _size(raw, "sliding_window_pattern", 4096)
            slides = [(layer + 1) % period > 0 for layer in layers]
        case "later":
            first = check_integer("max_window_layers", raw["max_window_layers"], 0)
            slides = [layer >= first for layer in layers]
        case "unrotated":  # use_sliding_window sets only this default: layer_types can still give a layer the window
            slides = [_flag(raw, "use_sliding_window") and not uses_rope[layer] for layer in layers]
        case rule:
            slides = [rule != "none"] * len(layers)
    kinds = [SLIDING if slide else FULL for slide in slides]
    if family.windows != "always":
        kinds = _per_layer(raw, "layer_types", kinds, (FULL, SLIDING))
    return tuple(
        LayerAttention(ropes[kind] if rotates else None, window if kind == SLIDING else 0)
        for kind, rotates in zip(kinds, uses_rope, strict=True)
    )
