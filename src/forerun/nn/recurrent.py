"""Layers whose state does not grow with the text."""

import math
from dataclasses import dataclass

from forerun.nn.layers import Sublayer
from forerun.nn.ops import Activation, Array, ConvSlot, Ops, ScanSlot
from forerun.nn.weights import Weight

MOST_TAPS = 256  # as in csrc/graph_layers.cpp
NO_STEP_LIMITS = (0.0, math.inf)
_L2_EPSILON = 1e-6


class Conv(Sublayer):
    """A causal convolution of each channel by itself."""

    def __init__(self, name: str, channels: int, taps: int, bias: bool = False, dilation: int = 1) -> None:
        self.weight = Weight(f"{name}.weight", (channels, taps))
        self.bias = Weight(f"{name}.bias", (channels,)) if bias else None
        self.slot = ConvSlot(name, channels, taps, dilation)

    def __call__(self, ops: Ops, x: Array) -> Array:
        mixed = ops.conv(x, self.slot, self.weight)
        return ops.add_bias(mixed, self.bias) if self.bias else mixed


@dataclass(eq=False, kw_only=True)
class ShortConv(Sublayer):
    """A convolution with a gate on each side, as in LFM2."""

    in_proj: Sublayer
    conv: Conv
    out_proj: Sublayer

    def __call__(self, ops: Ops, x: Array) -> Array:
        width = self.conv.slot.channels
        projected = self.in_proj(ops, x)
        input_gates = projected[:, :width]
        output_gates = projected[:, width : 2 * width]
        values = projected[:, 2 * width :]
        return self.out_proj(ops, output_gates * self.conv(ops, input_gates * values))


class TimeStep(Sublayer):
    """How far a token moves each head's state on, as in Mamba."""

    def __init__(self, name: str, heads: int) -> None:
        self.bias = Weight(f"{name}.dt_bias", (heads,))
        self.log_decay = Weight(f"{name}.A_log", (heads,), is_log_decay=True)

    def __call__(self, ops: Ops, x: Array) -> Array:
        return ops.apply("softplus", ops.add_bias(x, self.bias))

    def decays(self, ops: Ops, steps: Array) -> Array:
        return ops.apply("exp", steps * ops.vector(self.log_decay))


@dataclass(eq=False, kw_only=True)
class Mamba2(Sublayer):
    """A selective state space (Dao and Gu, 2024). Seen as linear attention, B is the keys and C is the queries."""

    in_proj: Sublayer
    conv: Conv
    time_step: TimeStep
    step_limits: tuple[float, float] = NO_STEP_LIMITS
    skip: Weight  # D, which passes some of each head's input by the state
    norm: Weight  # of all the columns, though each group of heads is normed by itself
    epsilon: float
    out_proj: Sublayer
    slot: ScanSlot

    def __call__(self, ops: Ops, x: Array) -> Array:
        value_width = self.slot.heads * self.slot.value_dim
        key_width = self.slot.key_heads * self.slot.key_dim
        projected = self.in_proj(ops, x)
        gates = projected[:, :value_width]
        mixed = ops.silu(self.conv(ops, projected[:, value_width : -self.slot.heads]))
        steps = self.time_step(ops, projected[:, -self.slot.heads :])
        if self.step_limits != NO_STEP_LIMITS:
            steps = ops.clamp(steps, *self.step_limits)
        values = mixed[:, :value_width]
        read = ops.scan(
            self.slot,
            queries=mixed[:, -key_width:],
            keys=mixed[:, value_width:-key_width],
            values=values,
            decays=self.time_step.decays(ops, steps),
            rates=steps,
        )
        skipped = values * ops.repeat(ops.vector(self.skip), self.slot.value_dim)
        gated = ops.glu(gates, read + skipped, "silu")
        normed = ops.rms_norm(gated, None, self.epsilon, width=value_width // self.slot.key_heads)
        return self.out_proj(ops, normed * ops.vector(self.norm))


@dataclass(eq=False, kw_only=True)
class GatedDeltaNet(Sublayer):
    """Linear attention by the gated delta rule (Yang, Kautz and Hatamizadeh, 2024)."""

    qkv_proj: Sublayer
    gate_proj: Sublayer
    rate_proj: Sublayer
    step_proj: Sublayer
    conv: Conv
    time_step: TimeStep
    norm: Sublayer
    out_proj: Sublayer
    slot: ScanSlot
    output_gate: Activation = "silu"

    def __call__(self, ops: Ops, x: Array) -> Array:
        key_dim = self.slot.key_dim
        key_width = self.slot.key_heads * key_dim
        mixed = ops.silu(self.conv(ops, self.qkv_proj(ops, x)))
        # An RMS norm gives the length sqrt(key_dim). Keys need the length 1, and queries 1 / sqrt(key_dim).
        normed = ops.rms_norm(mixed[:, : 2 * key_width], None, _L2_EPSILON / key_dim, width=key_dim)
        read = ops.scan(
            self.slot,
            queries=normed[:, :key_width] * (1 / key_dim),
            keys=normed[:, key_width:] * key_dim**-0.5,
            values=mixed[:, 2 * key_width :],
            decays=self.time_step.decays(ops, self.time_step(ops, self.step_proj(ops, x))),
            rates=ops.apply("sigmoid", self.rate_proj(ops, x)),
        )
        return self.out_proj(ops, ops.glu(self.gate_proj(ops, x), self.norm(ops, read), self.output_gate))
