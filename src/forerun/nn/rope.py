"""Rotary position embeddings, and the ways of scaling them to longer contexts."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from forerun.errors import ForerunError, UnsupportedError, check_number
from forerun.nn.settings import Settings

# The types of layer in a config's layer_types, which may each have a RoPE of their own.
FULL = "full_attention"
SLIDING = "sliding_attention"
LONGEST_CONTEXT = 2**23  # positions are exact in float32


class Rope(NamedTuple):
    frequencies: tuple[float, ...]  # one for each pair of dimensions that is rotated
    scale: float = 1.0  # of the cosines and sines


def rope_settings(config: Mapping[str, Any]) -> Settings:
    """A model's one RoPE, gathered from the old and new keys as transformers does."""
    parameters = as_object("rope_parameters", config.get("rope_parameters"))
    rope = completed(as_object("rope_scaling", config.get("rope_scaling")) or parameters, config)
    if original := config.get("original_max_position_embeddings"):  # this key alone wins over the one inside
        rope["original_max_position_embeddings"] = original
    return rope


def parse_rope(rope: Mapping[str, Any], head_dim: int, stated_context: int) -> Rope:
    """`rope` comes from `rope_settings` or `completed`, and `stated_context` is max_position_embeddings."""
    share = _number(rope, "partial_rotary_factor", 1)
    is_proportional = rope["rope_type"] == "proportional"
    size = head_dim if is_proportional and share <= 1 else int(head_dim * share)
    if not 2 <= size <= head_dim or size % 2:
        raise UnsupportedError(f"partial_rotary_factor = {share} is not supported: choose a model without it")
    base = _number(rope, "rope_theta", 10000)
    plain = [base ** (-pair / size) for pair in range(0, size, 2)]
    match rope["rope_type"]:
        case "default":
            return Rope(tuple(plain))
        case "linear":
            return Rope(_divided(plain, [_number(rope, "factor")] * len(plain)))
        case "proportional":  # the pairs span the whole head, but only the fastest of them turn
            turning = int(share * head_dim // 2)
            factor = _number(rope, "factor", 1)
            return Rope(tuple(frequency / factor if pair < turning else 0.0 for pair, frequency in enumerate(plain)))
        case "factors":  # as GGUF stores Llama 3's
            return Rope(_divided(plain, rope.get("short_factor")))
        case "longrope":
            original, factor = _original_and_factor(rope, stated_context)
            scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
            return Rope(_divided(plain, rope.get("short_factor")), _number(rope, "attention_factor", scale))
        case "llama3":
            original, factor = _original_and_factor(rope, stated_context)
            low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
            if high < low:
                raise ForerunError("RoPE's high_freq_factor must not be below its low_freq_factor")
            kept = [(original * frequency / math.tau - low) / max(high - low, 1e-9) for frequency in plain]
            return Rope(_blended(plain, kept, factor))
        case "yarn" if base != 1:
            return _yarn(rope, plain, base, stated_context)
        case kind:
            raise UnsupportedError(f"RoPE scaling of type {kind!r:.40} is not supported: choose a model without it")


def scaled_context(rope: Mapping[str, Any], stated_context: int, is_stated_after_scaling: bool = False) -> int:
    """The longest text that a model takes, given the RoPE settings of its layers with full attention."""
    match rope.get("rope_type"):
        case "longrope":  # past the original length, transformers changes the angles of the whole text
            original, _ = _original_and_factor(rope, stated_context)
            return int(min(original, stated_context))
        case "yarn":
            original, factor = _original_and_factor(rope, stated_context)
            return int(max(stated_context, original * factor))
        case "linear" if not is_stated_after_scaling:
            return int(stated_context * max(1, _number(rope, "factor")))
        case _:
            return stated_context


def as_object(name: str, value: object) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ForerunError(f"{name} must be a JSON object")
    return value or {}


def completed(rope: Mapping[str, Any], config: Mapping[str, Any]) -> Settings:
    """With its type, and with the two settings that it may leave to the top level of the config."""
    if nested := [key for key, value in rope.items() if isinstance(value, dict)]:
        raise UnsupportedError(f"a RoPE of its own for {nested[0]!r:.60} is not supported: choose a model without it")
    settings = Settings({key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")})
    settings.update({key: value for key, value in rope.items() if value is not None})
    settings["rope_type"] = rope.get("rope_type") or rope.get("type") or "default"
    return settings


def _number(rope: Mapping[str, Any], key: str, default: float | None = None) -> float:
    return check_number(key, default if rope.get(key) is None else rope[key], 1e-3, 1e12)


def _original_and_factor(rope: Mapping[str, Any], stated_context: int) -> tuple[float, float]:
    """The context that the model was first trained on, and how many times longer scaling makes it."""
    key = "original_max_position_embeddings"
    original = check_number(key, rope.get(key) or stated_context, 2, 2**31)
    return original, _number(rope, "factor", stated_context / original)


def _yarn(rope: Mapping[str, Any], plain: list[float], base: float, stated_context: int) -> Rope:
    original, factor = _original_and_factor(rope, stated_context)

    def pair_with_rotations(times: float) -> float:
        return len(plain) * math.log(original / (times * math.tau)) / math.log(base)

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first = pair_with_rotations(_number(rope, "beta_fast") if rope.get("beta_fast") else 32)
    last = pair_with_rotations(_number(rope, "beta_slow") if rope.get("beta_slow") else 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(plain) - 1)
    kept = [1 - (pair - first) / (last - first or 1e-3) for pair in range(len(plain))]
    scale = magnitude(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = magnitude(_number(rope, "mscale")) / magnitude(_number(rope, "mscale_all_dim"))
    return Rope(_blended(plain, kept, factor), _number(rope, "attention_factor", scale))


def _blended(plain: list[float], kept: list[float], factor: float) -> tuple[float, ...]:
    """Pairs that rotate fast stay as they are, slow ones are scaled, and those between are blended."""
    shares = (min(1, max(0, share)) for share in kept)
    return tuple(frequency * (share + (1 - share) / factor) for frequency, share in zip(plain, shares, strict=True))


def _divided(plain: list[float], factors: object) -> tuple[float, ...]:
    if not isinstance(factors, list) or len(factors) != len(plain):
        raise ForerunError(f"RoPE's short_factor must be a list of {len(plain)} numbers")
    return tuple(f / check_number("a RoPE factor", by, 1e-3, 1e38) for f, by in zip(plain, factors, strict=True))
