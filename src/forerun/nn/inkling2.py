"""Inkling 2's layers, whose weights go by their published names.

It differs from Llama in four ways:

- A learned bias by distance takes the place of RoPE.
- Keys, values and each sublayer's output go through a short convolution.
- The residual stream starts anew with each block of layers. A sublayer's input is attention over depth: a weighted
  mean of the finished blocks and the current one.
- Some blocks may run several times. Each later pass reads messages from the blocks of the pass before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add
from typing import NamedTuple

from forerun.nn.decoder import Decoder
from forerun.nn.layers import Attention, Embedding, Module, RMSNorm, Sublayer, sigmoid_gated
from forerun.nn.ops import Array, ConvSlot, Ops
from forerun.nn.weights import Part, Weight

_EPSILON = 1e-6  # of clipping and of attention over depth, whatever the config says


class NormedEmbedding(Embedding):
    def __init__(self, name: str, vocab_size: int, width: int, norm: RMSNorm) -> None:
        super().__init__(name, vocab_size, width)
        self.norm = norm

    def __call__(self, ops: Ops) -> Array:
        return self.norm(ops, super().__call__(ops))


class ShortConv(Sublayer):
    """A causal convolution of each channel, with a residual."""

    def __init__(self, name: str, slot: ConvSlot) -> None:
        self.weight = Weight(f"{name}.weight", (slot.channels, slot.taps))
        self.slot = slot

    def __call__(self, ops: Ops, x: Array) -> Array:
        return (ops.conv(x, self.slot, self.weight) + x) * (self.slot.taps + 1) ** -0.5


@dataclass(eq=False)
class ConvolvedProjection(Sublayer):
    projection: Sublayer
    conv: ShortConv

    def __call__(self, ops: Ops, x: Array) -> Array:
        return self.conv(ops, self.projection(ops, x))


class DynamicallyConvolvedProjection(Sublayer):
    """Each token adds weights of its own to the convolution, one for each head and tap."""

    def __init__(self, projection: Sublayer, name: str, slot: ConvSlot, heads: int, width: int) -> None:
        self.projection = projection
        self.slot = slot
        self.static: list[Weight] = []  # for each tap, the earliest first
        self.dynamic: list[Weight] = []
        channels, taps = slot.channels, slot.taps
        for tap in range(taps):
            distance = taps - 1 - tap
            published = Part(f"{name}.static_w", (taps, channels), rows=range(distance, distance + 1))
            in_gguf = Part(f"{name}.weight", (channels, taps), columns=range(tap, tap + 1))
            self.static.append(Weight(f"{name}.static.{tap}", (channels,), parts=(published, in_gguf)))
            rows = Part(f"{name}.weight_proj", (heads * taps, width), rows=range(distance, heads * taps, taps))
            self.dynamic.append(Weight(f"{name}.dynamic.{tap}", (heads, width), keeps_type=True, parts=(rows,)))

    def __call__(self, ops: Ops, x: Array) -> Array:
        channels = self.slot.channels
        total = self.projection(ops, x)
        inputs = ops.conv(total, self.slot, None)
        for tap, (static, dynamic) in enumerate(zip(self.static, self.dynamic, strict=True)):
            by_head = ops.linear(x, dynamic)
            weights = ops.add_bias(ops.repeat(by_head, channels // by_head.shape[1]), static)
            total = total + weights * inputs[:, tap * channels : (tap + 1) * channels]
        return total * (2 * self.slot.taps + 1) ** -0.5


class LogScale(NamedTuple):
    """Sharpens attention past the first `floor` tokens, by 1 + alpha * log(length / floor)."""

    floor: float
    alpha: float

    def __call__(self, ops: Ops) -> Array:
        ratio = ops.clamp((ops.positions() + 1) * (1 / self.floor), low=1)
        return ops.apply("log", ratio) * self.alpha + 1


@dataclass(eq=False)
class L2Clip(Sublayer):
    """Shortens each head that is longer than the limit."""

    head_dim: int
    limit: float
    weight: Weight | None = None  # multiplies first
    log_scale: LogScale | None = None  # multiplies last

    def __call__(self, ops: Ops, x: Array) -> Array:
        if self.weight:
            x = x * ops.vector(self.weight)
        lengths = ops.apply("sqrt", ops.sum_runs(x * x, self.head_dim))
        factors = ops.clamp(ops.apply("reciprocal", lengths + _EPSILON) * self.limit, high=1)
        if self.log_scale:
            factors = factors * ops.repeat(self.log_scale(ops), factors.shape[1])
        return x * ops.repeat(factors, self.head_dim)


class RelativeBias(Sublayer):
    """For each head, what it adds to its scores at each distance up to `extent`."""

    def __init__(self, projection: Sublayer, clip: L2Clip, name: str, extent: int) -> None:
        self.projection = projection
        self.clip = clip
        published = Part(f"{name}.proj", (clip.head_dim, extent), transposed=True)
        self.table = Weight(f"{name}.weight", (1, extent, clip.head_dim), keeps_type=True, parts=(published,))

    def __call__(self, ops: Ops, x: Array) -> Array:
        return ops.linear_by_head(self.clip(ops, self.projection(ops, x)), self.table)


@dataclass(eq=False, kw_only=True)
class RelativeAttention(Attention):
    sink_proj: Sublayer
    bias: RelativeBias

    def of_three_inputs(self, ops: Ops, x: Array, for_keys: Array, for_values: Array) -> Array:
        """All but the keys and values come from `x`."""
        assert self.k_proj and self.v_proj and self.q_norm and self.k_norm and self.v_norm and self.gate
        queries = self.q_norm(ops, self.q_proj(ops, x))
        keys = self.k_norm(ops, self.k_proj(ops, for_keys))
        values = self.v_norm(ops, self.v_proj(ops, for_values))
        ops.write_kv(self.slot, keys, values)
        attended = ops.attend(queries, self.slot, self.scoring, self.sink_proj(ops, x), self.bias(ops, x))
        return self.o_proj(ops, sigmoid_gated(ops, attended, self.gate(ops, x)))


@dataclass
class Depth:
    """What passes between stages beside the hidden state. Each array has had `normed_state` applied."""

    blocks: list[Array] = field(default_factory=list)  # the embedding, and then the result of each finished block
    last_pass: list[Array] = field(default_factory=list)  # the results of the looped blocks in the pass before


def normed_state(ops: Ops, hidden: Array) -> Array:
    return ops.rms_norm(hidden, None, _EPSILON)


def attend_over_depth(ops: Ops, query: Weight, states: Sequence[Array]) -> Array:
    """Each state is both a key and a value."""
    width = query.shape[0]
    vector = ops.vector(query)
    scores = ops.concat(*(ops.sum_runs(state * vector, width) for state in states)) * width**-0.5
    shares = _softmax(ops, scores)
    return reduce(add, (state * ops.repeat(shares[:, at : at + 1], width) for at, state in enumerate(states)))


def _softmax(ops: Ops, scores: Array) -> Array:
    """As 1 / sum(exp(other - own)), which needs no maximum: a huge sum just gives 0."""
    count = scores.shape[1]
    differences = ops.concat(*[scores] * count) - ops.repeat(scores, count)
    return ops.apply("reciprocal", ops.sum_runs(ops.apply("exp", differences), count))


class MessageGate(Module):
    """Mixes a message from the pass before into a sublayer's input."""

    def __init__(self, name: str, query: Weight, rank: int, epsilon: float) -> None:
        (width,) = query.shape
        self.query = query
        self.down = Weight(f"{name}.down_weight", (rank, 2 * width), keeps_type=True)
        self.forget = Weight(f"{name}.forget_weight", (width, rank), keeps_type=True)
        self.gain = Weight(f"{name}.gain_weight", (width, rank), keeps_type=True)
        self.epsilon = epsilon

    def __call__(self, ops: Ops, x: Array, depth: Depth) -> Array:
        message = attend_over_depth(ops, self.query, depth.last_pass)
        both = ops.rms_norm(ops.concat(x, message), None, self.epsilon, x.shape[1])
        narrow = ops.linear(both, self.down)
        forget = ops.apply("tanh", ops.linear(narrow, self.forget))
        gain = ops.apply("tanh", ops.linear(narrow, self.gain))
        return x - forget * x + gain * message


@dataclass(eq=False)
class Input(Module):
    """How a sublayer reads the states. Attention has three inputs, for its queries, keys and values."""

    query: Weight | None  # the first layer has none, and reads the embedding as it is
    gate: MessageGate | None
    norm: RMSNorm

    def finish(self, ops: Ops, mixed: Array, depth: Depth) -> Array:
        return self.norm(ops, self.gate(ops, mixed, depth) if self.gate else mixed)


@dataclass(eq=False, kw_only=True)
class AttentionStage(Sublayer):
    inputs: list[Input]
    attention: RelativeAttention
    conv: ShortConv
    starts_block: bool

    def run(self, ops: Ops, hidden: Array, depth: Depth) -> Array:
        current = normed_state(ops, hidden)
        states = [*depth.blocks, current]
        queries = dict.fromkeys(each.query for each in self.inputs)  # a sliding layer has one for all three
        mixed = {query: attend_over_depth(ops, query, states) if query else hidden for query in queries}
        # Equal inputs stay apart too. Every pass then fuses the same projections, and so shares their matrices.
        inputs = [each.finish(ops, mixed[each.query], depth) for each in self.inputs]
        update = self.conv(ops, self.attention.of_three_inputs(ops, *inputs))
        if self.starts_block:
            depth.blocks.append(ops.carry(current))
            return update
        return hidden + update


@dataclass(eq=False, kw_only=True)
class ExpertStage(Sublayer):
    input: Input
    experts: Sublayer
    conv: ShortConv

    def run(self, ops: Ops, hidden: Array, depth: Depth) -> Array:
        assert self.input.query
        mixed = attend_over_depth(ops, self.input.query, [*depth.blocks, normed_state(ops, hidden)])
        return hidden + self.conv(ops, self.experts(ops, self.input.finish(ops, mixed, depth)))


@dataclass(eq=False, kw_only=True)
class DepthDecoder(Decoder):
    """A looped layer is in `layers` once for each pass, with the same weights and state of its own."""

    final_query: Weight
    pass_starts: Sequence[int] = ()  # the first of `layers` in each pass through the loop
    carries_more: bool = True

    def __call__(self, ops: Ops) -> Array:
        hidden = ops.end_stage(self.embedding(ops))
        depth = Depth()
        for index, (attention, experts) in enumerate(self.layers):
            assert isinstance(attention, AttentionStage) and isinstance(experts, ExpertStage)
            if index in self.pass_starts[:1]:
                before_loop = ops.carry(hidden)
                blocks_before_loop = len(depth.blocks)
            elif index in self.pass_starts:
                looped = depth.blocks[blocks_before_loop + 1 :]  # the one between is `before_loop`
                depth = Depth(depth.blocks[:blocks_before_loop], [*looped, ops.carry(normed_state(ops, hidden))])
                hidden = before_loop
            hidden = ops.end_stage(attention.run(ops, hidden, depth))
            hidden = experts.run(ops, hidden, depth)
            if index == len(self.layers) - 1:  # in this stage, so that a pass can start at the final norm
                hidden = attend_over_depth(ops, self.final_query, [*depth.blocks, normed_state(ops, hidden)])
            hidden = ops.end_stage(hidden)
        return self.head(ops, ops.end_stage(self.norm(ops, hidden)))

    @property
    def active_size(self) -> int:
        """A looped weight counts in each pass."""
        return sum(module.active_size for module in (self.embedding, *self.sublayers, self.head))
