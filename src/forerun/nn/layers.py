"""Layers. Each names its weights and its state, and is a function over the ops."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from forerun.nn.ops import Activation, Array, Experts, KvSlot, Ops, Scoring
from forerun.nn.rope import Rope
from forerun.nn.weights import Weight

Found = TypeVar("Found")


class Module:
    """As in PyTorch, it owns the weights and modules among its attributes, also those in lists."""

    def find(self, kind: type[Found]) -> list[Found]:
        """Everything of this type that it owns, once each, in the order of its attributes."""
        return list(dict.fromkeys(part for part in _parts(self) if isinstance(part, kind)))

    @property
    def matrix_size(self) -> int:
        """How many weights its matrices hold."""
        return sum(math.prod(weight.shape) for weight in self.find(Weight) if len(weight.shape) > 1)

    @property
    def active_size(self) -> int:
        """How many of those one row uses."""
        return self.matrix_size - round(sum(each.size * (1 - each.active_share) for each in self.find(Experts)))


def _parts(value: object) -> Iterator[object]:
    yield value
    if isinstance(value, Module):
        for attribute in vars(value).values():
            yield from _parts(attribute)
    elif isinstance(value, list | Experts):
        for item in value:
            yield from _parts(item)


class Sublayer(Module):
    """Any module that maps rows to rows."""

    def __call__(self, ops: Ops, x: Array) -> Array:
        raise NotImplementedError


class Embedding(Module):
    def __init__(self, name: str, vocab_size: int, width: int, scale: float = 1) -> None:
        self.name = name
        self.weight = Weight(f"{name}.weight", (vocab_size, width), is_vocabulary=True)
        self.scale = scale

    def __call__(self, ops: Ops) -> Array:
        return scaled(ops.embed(self.weight), self.scale)


class Head(Sublayer):
    """The LM head. A tied one has the name of the embeddings."""

    def __init__(self, name: str, vocab_size: int, width: int, scale: float = 1, cap: float = 0) -> None:
        self.name = name
        self.weight = Weight(f"{name}.weight", (vocab_size, width), is_vocabulary=True)
        self.scale = scale
        self.cap = cap

    def __call__(self, ops: Ops, x: Array) -> Array:
        return ops.logits(x, self.weight, self.scale, self.cap)


class Linear(Sublayer):
    def __init__(self, name: str, inputs: int, outputs: int, bias: bool = False, keeps_type: bool = False) -> None:
        self.weight = Weight(f"{name}.weight", (outputs, inputs), keeps_type=keeps_type)
        self.bias = Weight(f"{name}.bias", (outputs,)) if bias else None

    def __call__(self, ops: Ops, x: Array) -> Array:
        return ops.linear(x, self.weight, self.bias)


class RMSNorm(Sublayer):
    """One that is narrower than its input norms each run of its own width, such as each head."""

    def __init__(self, name: str, width: int, epsilon: float, offset: float = 0, bias: bool = False) -> None:
        self.weight = Weight(f"{name}.weight", (width,), offset)
        self.bias = Weight(f"{name}.bias", (width,)) if bias else None
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Array) -> Array:
        normed = ops.rms_norm(x, self.weight, self.epsilon)
        return ops.add_bias(normed, self.bias) if self.bias else normed


@dataclass(eq=False)
class WeightlessNorm(Sublayer):
    """RMSNorm with no weight, of each run of `width` columns."""

    width: int
    epsilon: float

    def __call__(self, ops: Ops, x: Array) -> Array:
        return ops.rms_norm(x, None, self.epsilon, self.width)


class Columns(Sublayer):
    """Part of a projection's output, where a checkpoint stacks several in one tensor. It is still computed once."""

    def __init__(self, stacked: Linear, first: int, count: int) -> None:
        self.stacked = stacked
        self.columns = slice(first, first + count)

    def __call__(self, ops: Ops, x: Array) -> Array:
        return self.stacked(ops, x)[:, self.columns]


@dataclass(eq=False, kw_only=True)
class Attention(Sublayer):
    """Grouped-query attention."""

    q_proj: Sublayer
    k_proj: Sublayer | None  # without these two, it reads the KV that another layer writes to its slot
    v_proj: Sublayer | None
    o_proj: Sublayer
    q_norm: Sublayer | None = None
    k_norm: Sublayer | None = None
    v_norm: Sublayer | None = None
    gate: Sublayer | None = None  # its sigmoid multiplies each head's result, or each column of it
    sinks: Weight | None = None
    heads: int
    slot: KvSlot
    rope: Rope | None
    scoring: Scoring

    def __call__(self, ops: Ops, x: Array) -> Array:
        queries = self._with_position(ops, self.q_proj(ops, x), self.q_norm)
        self.write_kv(ops, x)
        attended = ops.attend(queries, self.slot, self.scoring, ops.vector(self.sinks) if self.sinks else None)
        if self.gate:
            attended = sigmoid_gated(ops, attended, self.gate(ops, x))
        return self.o_proj(ops, attended)

    def write_kv(self, ops: Ops, x: Array) -> None:
        """All that a row needs to do if only later rows will read it."""
        if not (self.k_proj and self.v_proj):
            return
        keys = self._with_position(ops, self.k_proj(ops, x), self.k_norm)
        values = self.v_proj(ops, x)
        ops.write_kv(self.slot, keys, self.v_norm(ops, values) if self.v_norm else values)

    @property
    def pair_cost(self) -> int:
        """Multiply-adds for one row to attend to one token."""
        return 2 * self.heads * self.slot.head_dim

    def _with_position(self, ops: Ops, heads: Array, norm: Sublayer | None) -> Array:
        if norm:
            heads = norm(ops, heads)
        return ops.rope(heads, self.rope, self.slot.head_dim) if self.rope else heads


@dataclass(eq=False, kw_only=True)
class GatedMLP(Sublayer):
    gate_proj: Sublayer
    up_proj: Sublayer
    down_proj: Sublayer
    activation: Activation

    def __call__(self, ops: Ops, x: Array) -> Array:
        gates = self.gate_proj(ops, x)
        return self.down_proj(ops, ops.glu(gates, self.up_proj(ops, x), self.activation))


@dataclass(eq=False)
class Residual(Sublayer):
    """x + scale * post_norm(body(norm(x))), where either norm may be absent."""

    norm: Sublayer | None
    body: Sublayer
    post_norm: Sublayer | None = None
    scale: float = 1

    def __call__(self, ops: Ops, x: Array) -> Array:
        update = self.body(ops, self.norm(ops, x) if self.norm else x)
        if self.post_norm:
            update = self.post_norm(ops, update)
        return x + scaled(update, self.scale)


def sigmoid_gated(ops: Ops, x: Array, gates: Array) -> Array:
    """Where there are fewer gates than columns, each serves a run of them."""
    run = x.shape[1] // gates.shape[1]
    return ops.glu(gates if run == 1 else ops.repeat(gates, run), x, "sigmoid")


def scaled(x: Array, factor: float) -> Array:
    return x if factor == 1 else x * factor
