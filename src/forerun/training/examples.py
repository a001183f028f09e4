"""What is learned from, and the shards that hold it."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.drafting.base import DraftRequest
from forerun.stored import StoredFormat
from forerun.tree import Floats

_SHARD = StoredFormat("training shard", 1)
_SHARD_BYTES = 2**26
_SHARD_SECONDS = 30  # that a kill may lose


class Example(NamedTuple):
    """One answer. Every token but the last has a row of states, and the last rows have the target's top tokens too."""

    tokens: NDArray[np.int32]
    states: NDArray[np.uint16]  # as bfloat16
    top_tokens: NDArray[np.int32]
    top_probs: Floats

    @property
    def roots(self) -> int:
        """Positions that a draft could start from. The first token of an answer is never drafted."""
        return len(self.top_tokens) - 1


class DecisionData(NamedTuple):
    """What a decision head saw during one answer, and what it should have said."""

    features: Floats
    labels: Floats


T = TypeVar("T", Example, DecisionData)
Keep = Callable[[DraftRequest, Example | DecisionData], None]


def size_of(item: Example | DecisionData) -> int:
    return sum(array.nbytes for array in item)


class ShardWriter:
    def __init__(self, folder: Path, stem: str, before_writing: Callable[[], None]) -> None:
        self._folder = folder
        self._stem = stem
        self._before_writing = before_writing
        self._waiting: list[tuple[int, Example | DecisionData]] = []
        self._bytes = 0
        self._due = time.monotonic() + _SHARD_SECONDS

    def add(self, number: int, item: Example | DecisionData) -> None:
        if self._bytes + size_of(item) > _SHARD_BYTES or time.monotonic() > self._due:
            self.flush()
        self._waiting.append((number, item))
        self._bytes += size_of(item)

    def flush(self) -> None:
        if self._waiting:
            arrays = {
                f"{index}.{field}": array
                for index, (_, item) in enumerate(self._waiting)
                for field, array in item._asdict().items()
            }
            about: dict[str, Any] = {"numbers": [number for number, _ in self._waiting]}
            self._before_writing()
            _SHARD.write(self._folder / f"{self._stem}-{time.time_ns()}.shard", about, arrays)
        self._waiting = []
        self._bytes = 0
        self._due = time.monotonic() + _SHARD_SECONDS


class Shards(Generic[T]):
    """Mapped, so that they need not fit in memory. Their order does not depend on who wrote them."""

    def __init__(self, folder: Path, kind: type[T], stem: str = "") -> None:
        self.items: list[tuple[int, T]] = []
        for path in folder.glob(f"{stem}*.shard"):
            about, arrays = _SHARD.read(path)
            try:
                for index, number in enumerate(about["numbers"]):
                    self.items.append((number, kind(*(arrays[f"{index}.{field}"] for field in kind._fields))))
            except (KeyError, TypeError):
                raise _SHARD.damaged(path) from None
        self.items.sort(key=lambda item: (item[0], len(item[1][0])))

    def where(self, chosen: Callable[[int], bool]) -> list[T]:
        return [item for number, item in self.items if chosen(number)]
