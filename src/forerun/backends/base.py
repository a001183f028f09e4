"""The contract of a back end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from forerun.models.inputs import Attachment
from forerun.tree import Floats

# Past this a pass gains no speed for each row, while its buffers and the wait for other requests keep growing.
PREFILL_ROWS = 168

Shapes = Literal["trees", "chains", "roots"]
"""The drafts that one pass can verify."""


@dataclass(eq=False)
class Cache:
    """What a model has computed of one sequence. Only its back end changes it."""

    tokens: list[int] = field(default_factory=list)  # committed
    pending_tokens: list[int] = field(default_factory=list)  # a tree that has been computed since
    pending_parents: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)

    def pending_path(self, tokens: Sequence[int]) -> list[int]:
        """The pending nodes that spell the longest prefix of `tokens`."""
        path: list[int] = []
        for node, (parent, token) in enumerate(zip(self.pending_parents, self.pending_tokens, strict=False)):
            if len(path) < len(tokens) and token == tokens[len(path)] and parent == (path[-1] if path else -1):
                path.append(node)
        return path


class Rows(NamedTuple):
    """New nodes for a cache's pending tree. A parent counts from its first node; -1 is the last committed token."""

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]
    outputs: int  # how many of the last nodes need logits
    open_ended: bool = False  # the last node's will not be read


def output_rows(work: Sequence[Rows]) -> list[int]:
    """Among the rows of the whole pass."""
    ends = accumulate(len(item.tokens) for item in work)
    return [row for item, end in zip(work, ends, strict=True) for row in range(end - item.outputs, end)]


class CostHint(NamedTuple):
    """A first guess at a pass's seconds, from the model's size. Only the ratios need to be about right."""

    reading: float  # the weights, once
    row: float  # arithmetic for each row
    slot: float  # reading one token of the cache
    pair: float  # one row attending to one token


class Backend(Protocol):
    vocab_size: int
    context: int
    page_slots: int
    total_pages: int
    cost_hint: CostHint
    shapes: Shapes

    @property
    def free_pages(self) -> int:
        """That no open cache holds."""

    @property
    def cached_pages(self) -> int:
        """Free pages that are kept for a later `open`."""

    def reusable(self, tokens: Sequence[int], owner: str = "") -> int:
        """How many of `tokens` a cache opened now would hold."""

    def open(self, tokens: Sequence[int], owner: str = "", attachment: Attachment | None = None) -> Cache:
        """A new cache, which holds as much of the start of `tokens` as this owner's other caches have computed.

        A model that reads only tokens ignores `attachment`.
        """

    def has_room(self, cache: Cache, rows: int) -> bool:
        """Whether there are pages for this many more pending nodes. Reserves them if so."""

    def forward(self, work: Sequence[Rows], wanted: NDArray[np.bool_] | None = None) -> list[Floats]:
        """Runs one pass and returns logits, [outputs, vocabulary], for each item.

        Tokens outside `wanted` may get minus infinity. If this raises, no cache has changed.
        """

    def commit(self, cache: Cache, tokens: Sequence[int]) -> None:
        """Commits as many of `tokens` as the pending tree holds along one path, and drops the rest of it."""

    def close(self, cache: Cache) -> None:
        """Gives the cache up. Its committed tokens may serve a later `open`."""

    def forget(self) -> None:
        """Drops what closed caches have left."""


@runtime_checkable
class Layered(Protocol):
    """A back end that can show its hidden states.

    State n enters layer n. Of the two after those, the first leaves the last layer and the second the final norm.
    """

    def inspect(
        self, work: Sequence[Rows], layers: Sequence[int], wanted: NDArray[np.bool_] | None = None
    ) -> list[tuple[Floats, Floats]]:
        """`forward`, and for each item the states of all its rows, [layers, rows, width]. `layers` must rise."""

    def begin(self, work: Sequence[Rows], layer: int) -> list[Floats]:
        """The states that enter this layer, at the last `outputs` nodes of each item. No cache changes.

        An item is a whole tree, whose other nodes came in earlier calls. Its cache must have room, and none pending.
        """


class Embeddings(Protocol):
    """A model's input embeddings, or its head."""

    @property
    def lengths(self) -> Floats: ...

    def rows(self, tokens: Sequence[int]) -> Floats: ...

    def products(self, tokens: Sequence[int]) -> Floats:
        """With every token's: [tokens, vocabulary]."""
