"""Powers of two that keep a layer's keys and values within the range of a float16 KV cache.

Ordinary models need none. A model trained in bfloat16 may, since that type has float32's range.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forerun import _core
from forerun.backends.native.weights import Stack
from forerun.models.config import Config
from forerun.models.tensors import Checkpoint

# A layer is left as it is while the bound on its keys or values lies in this range. Below it, usual values, which are
# some hundred times smaller than the bound, would be subnormal. Above it, they could overflow.
_LOWEST_BOUND = 2.0**-6
_HIGHEST_BOUND = 2.0**15
# Otherwise the bound is brought to this power of two, which leaves room for RoPE to mix two dimensions.
_SCALED_EXPONENT = 14
# The scale and its inverse must stay well within float32.
_LARGEST_EXPONENT = 60


def set_kv_scales(store: _core.KvStore, config: Config, checkpoint: Checkpoint, stacks: Mapping[str, Stack]) -> None:
    width = config.kv_heads * config.head_dim
    first_key = config.heads * config.head_dim
    key_rows = range(first_key, first_key + width)
    value_rows = range(first_key + width, first_key + 2 * width)
    for layer in range(config.layers):
        projection = _Projection(config, checkpoint, stacks[f"{layer}.qkv"], layer)
        if config.family.head_norms:
            key_norm = _norm_weight(config, checkpoint, f"model.layers.{layer}.self_attn.k_norm.weight")
            key_scale = _scale_for(math.sqrt(config.head_dim) * np.abs(key_norm).max())
        else:
            key_scale = projection.scale(key_rows)
        store.set_scales(layer, key_scale, projection.scale(value_rows))


class _Projection:
    """A layer's stacked query, key and value matrices, with the RMS norm before them."""

    def __init__(self, config: Config, checkpoint: Checkpoint, stack: Stack, layer: int) -> None:
        self._checkpoint = checkpoint
        self._stack = stack
        self._prefix = f"model.layers.{layer}."
        self._norm = _norm_weight(config, checkpoint, self._prefix + "input_layernorm.weight")

    def scale(self, rows: range) -> float:
        """One row shows that a layer is ordinary, so start-up reads no more of it.

        If that row misleads, an overflow still ends its request with an error.
        """
        if _scale_for(self._bound(rows[:1])) == 1:
            return 1.0
        return _scale_for(self._bound(rows) + self._largest_bias(rows))

    def _bound(self, rows: range) -> float:
        """No output of these rows can be larger, since a normed input has the length sqrt(width) at most."""
        first = rows.start
        for tensor in self._stack.tensors:
            if first < tensor.shape[0]:
                break
            first -= tensor.shape[0]
        weights = replace(tensor, paired_rows=0).read_floats(first, len(rows))  # the order of rows does not matter
        with np.errstate(invalid="ignore"):
            lengths = np.linalg.norm(weights.reshape(len(rows), -1) * self._norm, axis=1)
        return math.sqrt(len(self._norm)) * float(lengths.max())

    def _largest_bias(self, rows: range) -> float:
        names = (f"{self._prefix}self_attn.{part}.bias" for part in ("q_proj", "k_proj", "v_proj", "qkv_proj"))
        biases = [self._checkpoint.tensors[name].read_floats() for name in names if name in self._checkpoint.tensors]
        return float(np.abs(np.concatenate(biases)[rows.start : rows.stop]).max(initial=0)) if biases else 0.0


def _norm_weight(config: Config, checkpoint: Checkpoint, name: str) -> NDArray[np.float64]:
    offset = 1 if config.family.gemma and not checkpoint.is_gguf else 0
    return checkpoint.tensors[name].read_floats().astype(np.float64) + offset


def _scale_for(bound: float) -> float:
    if not 0 < bound < math.inf or _LOWEST_BOUND <= bound <= _HIGHEST_BOUND:
        return 1.0
    exponent = _SCALED_EXPONENT - math.ceil(math.log2(bound))
    return math.ldexp(1, max(-_LARGEST_EXPONENT, min(_LARGEST_EXPONENT, exponent)))
