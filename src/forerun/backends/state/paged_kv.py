"""The state of attention layers: keys and values for each token, in pages."""

from collections.abc import Sequence
from typing import Protocol

from forerun.backends.base import Cache
from forerun.backends.state.layer_state import LayerState


class KvPages(Protocol):
    """The memory of the pages, in C++ or in PyTorch."""

    def compact(self, table: Sequence[int], first: int, sources: Sequence[int], /) -> None:
        """Moves the slots `sources` of a page table, which rise, to its slots from `first` on."""

    def copy_page(self, source: int, destination: int, /) -> None: ...


class PagedKv(LayerState):
    """Pending nodes lie in the slots after the committed tokens, in the order that they were added."""

    def __init__(self, memory: KvPages) -> None:
        self.memory = memory

    def commit(self, cache: Cache, path: Sequence[int]) -> None:
        is_in_place = not path or path[-1] == len(path) - 1
        if not is_in_place:
            committed = len(cache.tokens)
            self.memory.compact(cache.pages, committed, [committed + node for node in path])

    def fork(self, source: Cache, fork: Cache) -> None:
        """Full pages are shared, so usually only the last is copied. Even that may be handed over whole."""
        for source_page, page in zip(source.pages, fork.pages, strict=False):
            if source_page != page:
                self.memory.copy_page(source_page, page)
