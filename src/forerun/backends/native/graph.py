"""Turns a traced network into one C++ graph."""

from collections.abc import Sequence
from typing import Protocol

from forerun import _core
from forerun.backends.base import Rows
from forerun.backends.native.buffers import BufferPlan
from forerun.backends.native.tracer import Node, Value
from forerun.nn.ops import KvSlot, Weight
from forerun.nn.rope import Rope
from forerun.tree import Floats

# These need a row's token or position, so they run on every row of a pass.
_POSITIONAL = ("embed", "rope", "write_kv", "attend")

Segment = tuple[Sequence[int], int, Sequence[int], Sequence[int], int, int, int]
"""One sequence's share of a pass, as in csrc/batch.h."""


class LoadedWeights(Protocol):
    def matrices(self, weights: Sequence[Weight]) -> Sequence[_core.Matrix]:
        """These weights stacked. It takes several matrices where their formats differ."""

    def vector(self, weight: Weight) -> Floats: ...


def segment_of(item: Rows) -> Segment:
    cache = item.cache
    return cache.pages, len(cache.tokens), [*cache.pending_parents, *item.parents], item.tokens, item.outputs, 0, 0


def kv_shape(slots: Sequence[KvSlot], weights: str) -> _core.KvShape:
    precision = _core.Format.f32 if weights == "f32" else _core.Format.f16
    return _core.KvShape(precision, [(slot.heads, slot.head_dim) for slot in slots])


def last_on_every_row(nodes: Sequence[Node]) -> int | None:
    """After this node, rows that need no logits have left all that matters in the KV cache."""
    return max((index for index, node in enumerate(nodes) if node.op in _POSITIONAL), default=None)


def build_graph(
    nodes: Sequence[Node],
    weights: LoadedWeights,
    pool: _core.Pool,
    store: _core.KvStore | None = None,
    slots: Sequence[KvSlot] = (),
) -> _core.Graph:
    """`slots` are the store's layers, in order."""
    builder = _Builder(_core.Graph(pool, store), BufferPlan(nodes), weights, slots)
    narrowing = last_on_every_row(nodes)
    for index, node in enumerate(nodes):
        builder.add(node)
        if index == narrowing:
            builder.graph.keep_outputs(builder.plan.live_after(index))
    return builder.graph


class _Builder:
    def __init__(self, graph: _core.Graph, plan: BufferPlan, weights: LoadedWeights, slots: Sequence[KvSlot]) -> None:
        self.graph = graph
        self.plan = plan
        self._weights = weights
        self._layers = {slot: layer for layer, slot in enumerate(slots)}
        self._ropes: dict[Rope, int] = {}
        for width in plan.widths:
            graph.buffer(width)

    def add(self, node: Node) -> None:
        graph = self.graph
        inputs = [self._columns(value) for value in node.inputs]
        match node.op:
            case "input":
                graph.input(self._result(node))
            case "embed":
                (table,) = self._weights.matrices(node.weights)
                graph.embed(table, self._result(node))
            case "linear":
                first = 0
                for matrix in self._weights.matrices(node.weights):
                    graph.linear(matrix, inputs[0], self._result(node, first, matrix.channels))
                    first += matrix.channels
            case "add":
                graph.add(inputs[0], inputs[1], self._result(node))
            case "times":
                graph.times(inputs[0], inputs[1], self._result(node))
            case "scale":
                (factor,) = node.settings
                graph.scale(inputs[0], factor, self._result(node))
            case "add_bias":
                graph.add_bias(inputs[0], self._vector(node), self._result(node))
            case "rms_norm":
                (epsilon,) = node.settings
                weight = self._vector(node) if node.weights else [1.0] * node.width
                graph.rms_norm(inputs[0], weight, epsilon, self._result(node))
            case "silu":
                graph.silu(inputs[0], self._result(node))
            case "gelu":
                graph.gelu(inputs[0], self._result(node))
            case "glu":
                (activation,) = node.settings
                graph.glu(_core.Activation[activation], inputs[0], inputs[1], self._result(node))
            case "concat":
                self._copy_inputs(node)
            case "rope":
                rope, head_dim = node.settings
                self._copy_inputs(node)
                graph.apply_rope(self._result(node), head_dim, self._rope(rope))
            case "write_kv":
                (slot,) = node.settings
                graph.write_kv(self._layers[slot], inputs[0], inputs[1])
            case "attend":
                slot, scoring = node.settings
                settings = scoring.scale, scoring.cap, scoring.window, scoring.causal
                graph.attend(self._layers[slot], inputs[0], *settings, self._result(node))
            case "end_stage":
                self._copy_inputs(node)
                graph.stage()
            case "output_state":
                graph.output_state(inputs[0])
            case "logits":
                scale, cap = node.settings
                (head,) = self._weights.matrices(node.weights)
                graph.output_logits(head, inputs[0], scale, cap)
            case _:
                raise NotImplementedError(node.op)

    def _columns(self, value: Value) -> _core.Columns:
        return _core.Columns(*self.plan.place(value), value.width)

    def _result(self, node: Node, offset: int = 0, width: int | None = None) -> _core.Columns:
        buffer, first = self.plan.result_place(node)
        return _core.Columns(buffer, first + offset, width or node.width)

    def _copy_inputs(self, node: Node) -> None:
        """Into the result's place, side by side, unless they are there already."""
        buffer, first = self.plan.result_place(node)
        for value in node.inputs:
            if self.plan.place(value) != (buffer, first):
                self.graph.copy(self._columns(value), _core.Columns(buffer, first, value.width))
            first += value.width

    def _vector(self, node: Node) -> list[float]:
        return list(self._weights.vector(node.weights[0]).tolist())

    def _rope(self, rope: Rope) -> int:
        if rope not in self._ropes:
            self._ropes[rope] = self.graph.rope(rope.frequencies, rope.scale)
        return self._ropes[rope]
