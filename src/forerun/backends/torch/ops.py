"""The ops of `nn/ops.py` in PyTorch, for running a trained drafter and for training one."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from forerun.nn.ops import Activation, KvSlot, Scoring, Weight
from forerun.nn.rope import Rope


class KvCache(Protocol):
    """Where the rows of one pass stand in their texts, and what each may see. Tensors are [rows, heads, head_dim]."""

    @property
    def positions(self) -> Tensor: ...

    def write(self, slot: KvSlot, keys: Tensor, values: Tensor) -> None: ...

    def attend(self, queries: Tensor, slot: KvSlot, scoring: Scoring) -> Tensor: ...


class TorchOps:
    """One pass, over a row for each of `tokens`."""

    def __init__(self, weights: Mapping[str, Tensor], tokens: Tensor, kv: KvCache) -> None:
        self.weights = weights
        self.tokens = tokens
        self._kv = kv
        self._rope_tables: dict[Rope, tuple[Tensor, Tensor]] = {}

    def embed(self, table: Weight) -> Tensor:
        return self.weights[table.name][self.tokens]

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        matrix = self.weights[weight.name]
        if not torch.is_autocast_enabled(x.device.type):
            x = x.to(matrix.dtype)
        return functional.linear(x, matrix, self.weights[bias.name] if bias else None)

    def add_bias(self, x: Tensor, bias: Weight) -> Tensor:
        return x + self.weights[bias.name]

    def rms_norm(self, x: Tensor, weight: Weight | None, epsilon: float) -> Tensor:
        if weight is None:
            return functional.rms_norm(x.float(), x.shape[1:], None, epsilon)
        factors = self.weights[weight.name].float()
        if weight.offset:
            factors = factors + weight.offset
        return functional.rms_norm(x.reshape(-1, len(factors)).float(), factors.shape, factors, epsilon).view(x.shape)

    def silu(self, x: Tensor) -> Tensor:
        return functional.silu(x)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def glu(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        activated = functional.silu(gates) if activation == "silu" else functional.gelu(gates, approximate="tanh")
        return activated * values

    def concat(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)

    def rope(self, heads: Tensor, rope: Rope, head_dim: int) -> Tensor:
        pairs = len(rope.frequencies)
        first, second, rest = _by_head(heads, head_dim).tensor_split([pairs, 2 * pairs], dim=2)
        cosines, sines = (table.to(heads.dtype) for table in self._rope_table(rope))
        rotated = [first * cosines - second * sines, second * cosines + first * sines]
        return torch.cat([*rotated, rest], dim=2).flatten(1)

    def write_kv(self, slot: KvSlot, keys: Tensor, values: Tensor) -> None:
        self._kv.write(slot, _by_head(keys, slot.head_dim), _by_head(values, slot.head_dim))

    def attend(self, queries: Tensor, slot: KvSlot, scoring: Scoring) -> Tensor:
        return self._kv.attend(_by_head(queries, slot.head_dim), slot, scoring).flatten(1)

    def end_stage(self, hidden: Tensor) -> Tensor:
        return hidden

    def logits(self, x: Tensor, head: Weight, scale: float = 1, cap: float = 0) -> Tensor:
        logits = self.linear(x, head)
        if scale != 1:
            logits = logits * scale
        return torch.tanh(logits / cap) * cap if cap else logits

    def _rope_table(self, rope: Rope) -> tuple[Tensor, Tensor]:
        if rope not in self._rope_tables:
            positions = self._kv.positions
            angles = positions[:, None, None].float() * torch.tensor(rope.frequencies, device=positions.device)
            self._rope_tables[rope] = angles.cos() * rope.scale, angles.sin() * rope.scale
        return self._rope_tables[rope]


def _by_head(x: Tensor, head_dim: int) -> Tensor:
    return x.reshape(len(x), -1, head_dim)
