"""Powers of two that keep a layer's keys and values within the range of a float16 KV cache.

Ordinary models need none. A model trained in bfloat16 may, since that type has float32's range.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from forerun import _core
from forerun.backends.native.traced_model import TracedModel
from forerun.backends.native.tracer import Value
from forerun.models.tensors import Checkpoint
from forerun.nn.weights import Weight
from forerun.tree import Floats

# A layer is left as it is while the bound on its keys or values lies in this range. Below it, usual values, which are
# some hundred times smaller than the bound, would be subnormal. Above it, they could overflow.
_LOWEST_BOUND = 2.0**-6
_HIGHEST_BOUND = 2.0**15
# Otherwise the bound is brought to this power of two, which leaves room for RoPE to mix two dimensions.
_SCALED_EXPONENT = 14
# The scale and its inverse must stay well within float32.
_LARGEST_EXPONENT = 60


def set_kv_scales(store: _core.KvStore, model: TracedModel) -> None:
    for node in model.nodes:
        if node.op == "write_kv":
            (slot,) = node.settings
            keys, values = (_scale_of(value, model.checkpoint) for value in node.inputs)
            store.set_scales(model.slots.index(slot), keys, values)


def _scale_of(value: Value, checkpoint: Checkpoint) -> float:
    """One column shows that a layer is ordinary, so start-up reads only one row of its projection.

    If that column misleads, an overflow still ends its request with an error.
    """
    if _scale_for(_bound(value[:, :1], checkpoint, with_bias=False)) == 1:
        return 1.0
    return _scale_for(_bound(value, checkpoint, with_bias=True))


def _bound(value: Value, checkpoint: Checkpoint, with_bias: bool) -> float:
    """No column of the value can be larger, before RoPE. It is infinite where the ops that made it give no bound."""
    node = value.node
    columns = slice(value.first, value.first + value.width)
    match node.op:
        case "rope":
            return _bound(node.inputs[0][:, columns], checkpoint, with_bias)
        case "add_bias":
            bias = np.abs(checkpoint.vector(node.weights[0])[columns]).max() if with_bias else 0
            return _bound(node.inputs[0][:, columns], checkpoint, with_bias) + float(bias)
        case "rms_norm" if node.weights:  # a normed run has the length sqrt(width) at most
            weight = checkpoint.vector(node.weights[0])
            return math.sqrt(len(weight)) * float(np.abs(weight).max())
        case "linear" if node.inputs[0].node.op == "rms_norm" and node.inputs[0].node.weights:
            norm = checkpoint.vector(node.inputs[0].node.weights[0]).astype(np.float64)
            rows = _read_rows(checkpoint, node.weights, value.first, value.width)
            with np.errstate(invalid="ignore"):
                return math.sqrt(len(norm)) * float(np.linalg.norm(rows * norm, axis=1).max())
        case _:
            return math.inf


def _read_rows(checkpoint: Checkpoint, stack: Sequence[Weight], first: int, count: int) -> Floats:
    """They all lie in one of the stacked weights."""
    for weight in stack:
        if first < weight.shape[0]:
            break
        first -= weight.shape[0]
    tensor = replace(checkpoint.tensors[weight.name], paired_rows=0)  # the order of the rows does not matter
    return tensor.read_floats(first, count).reshape(count, -1)


def _scale_for(bound: float) -> float:
    if not 0 < bound < math.inf or _LOWEST_BOUND <= bound <= _HIGHEST_BOUND:
        return 1.0
    exponent = _SCALED_EXPONENT - math.ceil(math.log2(bound))
    return math.ldexp(1, max(-_LARGEST_EXPONENT, min(_LARGEST_EXPONENT, exponent)))
