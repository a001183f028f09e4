"""A language model, as a list of stages over named state slots."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from forerun.errors import ForerunError
from forerun.nn.layers import Embedding, Head, Module, Sublayer
from forerun.nn.ops import Array, Ops

EMBEDDINGS = "model.embed_tokens"
HEAD = "lm_head"


class Dimensions(NamedTuple):
    """What a drafter must know of its target. Hidden state n enters layer n, and state `layers` leaves the last."""

    layers: int
    width: int
    vocabulary: int

    @property
    def final(self) -> int:
        """The number of the hidden state that has had the final norm."""
        return self.layers + 1

    def check_width(self, width: int) -> int:
        if width != self.width:
            raise ForerunError(f"it takes states of width {width}, and the target's have {self.width}")
        return width


@dataclass(eq=False, kw_only=True)
class Decoder(Module):
    """Stage 0 is the embedding, each sublayer is the next stage, and the last is the final norm.

    Only the hidden state passes from one stage to the next, so a pass can skip stages, start at one, or stop early.
    """

    embedding: Embedding
    layers: list[list[Sublayer]]  # each layer's sublayers, usually attention and an MLP
    norm: Sublayer
    head: Head
    carries_more: bool = False  # a subclass passes more than the hidden state on, so the model has no views

    def __call__(self, ops: Ops) -> Array:
        hidden = ops.end_stage(self.embedding(ops))
        for stage in (*self.sublayers, self.norm):
            hidden = ops.end_stage(stage(ops, hidden))
        return self.head(ops, hidden)

    @property
    def dimensions(self) -> Dimensions:
        vocab_size, width = self.embedding.weight.shape
        return Dimensions(len(self.layers), width, vocab_size)

    @property
    def sublayers(self) -> list[Sublayer]:
        return [sublayer for layer in self.layers for sublayer in layer]

    @cached_property
    def stage_giving(self) -> tuple[int, ...]:
        """For each hidden state, the stage that it comes from."""
        return tuple(accumulate([0, *map(len, self.layers), 1]))

    def stages_between(self, first_layer: int, end_layer: int, skipped: Collection[int] = ()) -> list[int]:
        """Of those layers, but for the `skipped` sublayers, which count from 0 through the whole model."""
        sublayers = range(self.stage_giving[first_layer], self.stage_giving[end_layer])
        return [sublayer + 1 for sublayer in sublayers if sublayer not in skipped]

    def with_own_head(self) -> "Decoder":
        """For a checkpoint that has a head of its own, whatever its config says."""
        vocab_size, width = self.head.weight.shape
        return replace(self, head=Head(HEAD, vocab_size, width, self.head.scale, self.head.cap))
