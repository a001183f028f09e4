"""The contract between the page pool and what a model's layers keep in it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from forerun.backends.base import Cache
from forerun.backends.state.snapshots import Snapshot


class LayerState(ABC):
    """The state of some layers, for every sequence. A model has one for each kind of layer that keeps any.

    `PagedCaches` decides which sequence has which pages, and tells each state. State that grows with the text lives
    in a cache's `pages`, and state that does not, such as a recurrent layer's, in its `fixed_pages`.
    """

    shares_pages = True
    """Whether sequences that start alike can read one copy of a full page."""

    def reserve(self, cache: Cache, pages: Sequence[int]) -> None:  # noqa: B027
        """These pages are about to join the cache. They hold whatever their last sequence left."""

    def committable(self, cache: Cache, path: Sequence[int]) -> int:
        """How many of these pending nodes it can commit."""
        return len(path)

    @abstractmethod
    def commit(self, cache: Cache, path: Sequence[int]) -> None:
        """These pending nodes are about to follow the cache's committed tokens, and the others to be dropped.

        If it is interrupted, the state of the tokens that were committed before must still be whole.
        """

    @abstractmethod
    def fork(self, source: Cache, fork: Cache) -> None:
        """Gives a new cache the state of `source`'s committed tokens.

        It has its pages, some of which are `source`'s. It gets the last of its tokens afterwards.
        """

    def resumable(self, prefix: Cache) -> int:
        """How many of a cached prefix's tokens it can fork from. A recurrent layer can only where it has a snapshot."""
        return len(prefix.tokens)

    def snapshot(self, cache: Cache, is_closing: bool) -> Snapshot | None:
        """Some of the cache's fixed pages that it has finished with, and that the prefix cache should keep.

        It is asked after each commit, and before a close.
        """
        return None

    def free(self, cache: Cache) -> None:  # noqa: B027
        """Drops whatever it holds for the cache outside the pages."""
