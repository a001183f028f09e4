"""Runs a drafter's network on placeholders, and so writes its operations to a tape."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from forerun import _core
from forerun.backends.trained import window_of
from forerun.models.drafters.drafter import TrainedDrafter
from forerun.tree import Floats

OUTPUTS = ...
"""As an index, the rows that are outputs."""


@dataclass(frozen=True)
class Value:
    """Stands for an array of any number of rows."""

    tape: _core.Tape
    number: int

    @property
    def shape(self) -> tuple[None, int]:
        return None, self.tape.width(self.number)

    def __add__(self, other: "Value") -> "Value":
        return Value(self.tape, self.tape.add(self.number, other.number))

    def __mul__(self, other: "Value | float") -> "Value":
        if isinstance(other, Value):
            return Value(self.tape, self.tape.times(self.number, other.number))
        return Value(self.tape, self.tape.scale(self.number, other))

    def __getitem__(self, index: tuple[slice, slice] | EllipsisType) -> "Value":
        if not isinstance(index, tuple):
            return Value(self.tape, self.tape.keep_outputs(self.number))
        columns = range(self.shape[1])[index[1]]
        assert index[0] == slice(None) and columns.step == 1
        return Value(self.tape, self.tape.join([(self.number, columns.start, len(columns))]))


class Recorder:
    """Both the network's `Arithmetic` and its `Memory`."""

    def __init__(
        self,
        tape: _core.Tape,
        drafter: TrainedDrafter,
        matrices: Mapping[str, _core.Matrix],
        vectors: Mapping[str, Floats],
        embed: Callable[[Sequence[int], str], Floats],
    ) -> None:
        self.tape = tape
        self.tables: list[str] = []  # whose embeddings of the tokens are the tape's last inputs
        self._drafter, self._matrices, self._vectors, self._embed = drafter, matrices, vectors, embed

    def input(self, width: int) -> Value:
        return Value(self.tape, self.tape.input(width))

    def embed(self, tokens: Any, name: str = "") -> Value:
        self.tables.append(name)
        return self.input(self._embed([0], name).shape[1])

    def linear(self, rows: Value, name: str) -> Value:
        return self._with_bias(self.tape.multiply(self._matrices[name], rows.number), name)

    def norm(self, rows: Value, name: str, epsilon: float) -> Value:
        weight = self._vectors[f"{name}.weight"].tolist() if name else [1.0] * rows.shape[1]
        return self._with_bias(self.tape.rms_norm(rows.number, weight, epsilon), name)

    def join(self, *parts: Value) -> Value:
        return Value(self.tape, self.tape.join([(part.number, 0, part.shape[1]) for part in parts]))

    def silu(self, rows: Value) -> Value:
        return Value(self.tape, self.tape.silu(rows.number))

    def gelu(self, rows: Value) -> Value:
        return Value(self.tape, self.tape.gelu(rows.number))

    def remember(self, layer: int, keys: Value, values: Value) -> None:
        self.attend(layer, keys[:, :0], keys, values)

    def attend(self, layer: int, queries: Value, keys: Value, values: Value, mutual: bool = False) -> Value:
        config = self._drafter.network.attention
        assert config
        qkv, heads = self.join(queries, keys, values).number, queries.shape[1] // config.head_dim
        window = window_of(config, layer, self._drafter.window)
        return Value(self.tape, self.tape.attend(qkv, layer, heads, config.attention_scale, window, mutual))

    def _with_bias(self, value: int, name: str) -> Value:
        bias = self._vectors.get(f"{name}.bias")
        return Value(self.tape, value if bias is None else self.tape.add_bias(value, bias.tolist()))
