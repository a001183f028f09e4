"""The ops that every network is written in, targets and drafters alike.

The native back end traces them into one C++ graph (`backends/native/tracer.py`). PyTorch runs them as they come, for
drafting on a GPU and for training (`backends/torch/ops.py`).
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

from forerun.nn.rope import Rope

Array = Any
"""[rows, width], with a row for each token of the pass. It has `+`, `-`, `*`, `shape` and slices of columns."""

Activation = Literal["silu", "gelu"]
"""Of a gated MLP, where GELU is the approximation by tanh."""


@dataclass(frozen=True)
class Weight:
    """A tensor of a checkpoint, under the name that transformers gives it."""

    name: str
    shape: tuple[int, ...]
    offset: float = 0  # to add to a norm's stored values. A GGUF file has it added already.
    is_vocabulary: bool = False  # it has a row for each token


@dataclass(frozen=True)
class KvSlot:
    """A named part of a sequence's state, with keys and values for each token. Layers share KV by naming one slot."""

    name: str
    heads: int
    head_dim: int


@dataclass(frozen=True)
class Scoring:
    """How attention scores a query against keys."""

    scale: float
    cap: float = 0  # scores are squashed to within this; 0 is not at all
    window: int = 0  # how many tokens a query sees, its own included; 0 is all
    causal: bool = True  # if not, the new rows of a sequence all see each other


class Ops(Protocol):
    """One pass. It knows each row's token, position and sequence, so a layer never handles those."""

    def embed(self, table: Weight) -> Array:
        """The table's row for each row's token."""

    def linear(self, x: Array, weight: Weight, bias: Weight | None = None) -> Array: ...

    def add_bias(self, x: Array, bias: Weight) -> Array: ...

    def rms_norm(self, x: Array, weight: Weight | None, epsilon: float) -> Array:
        """Of each run of columns as long as the weight, such as each head. With no weight, of the whole row."""

    def silu(self, x: Array) -> Array: ...

    def gelu(self, x: Array) -> Array:
        """The exact function."""

    def glu(self, gates: Array, values: Array, activation: Activation) -> Array:
        """activation(gates) * values"""

    def concat(self, *parts: Array) -> Array: ...

    def rope(self, heads: Array, rope: Rope, head_dim: int) -> Array: ...

    def write_kv(self, slot: KvSlot, keys: Array, values: Array) -> None: ...

    def attend(self, queries: Array, slot: KvSlot, scoring: Scoring) -> Array:
        """Over the KV of each row's own text, which must include the row itself by now."""

    def end_stage(self, hidden: Array) -> Array:
        """A pass can be tapped, started or stopped here. Only the result may be used afterwards."""

    def logits(self, x: Array, head: Weight, scale: float = 1, cap: float = 0) -> Array: ...
