"""Keeps what is learned from one owner's text away from the others, whose speed would reveal it."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

MOST_OWNERS = 32  # as many as can have a request running at once


class PerOwner(Generic[T]):
    """A table for each owner, made on first use.

    Clients can name any number of owners, so their tables together keep within `budget` bytes, as `size_of` counts
    them. The one that was used longest ago is forgotten first. The default owner's is never forgotten, since the user
    may save it, so only its own capacity bounds it.
    """

    def __init__(self, make: Callable[[], T], size_of: Callable[[T], int] = lambda _: 0) -> None:
        self.budget = math.inf
        self._make = make
        self._size_of = size_of
        self._tables: OrderedDict[str, T] = OrderedDict()
        self.get = self._tables.get  # unlike indexing, this makes no table and does not count as a use

    def __getitem__(self, owner: str) -> T:
        if owner not in self._tables:
            if len(self._tables) >= MOST_OWNERS:
                oldest = next(name for name in self._tables if name)  # the default owner's name is empty
                del self._tables[oldest]
            self._tables[owner] = self._make()
        self._tables.move_to_end(owner)
        return self._tables[owner]

    def trim(self) -> None:
        """Forgets tables until the rest are within the budget. Call it after tables have grown."""
        sizes = {owner: self._size_of(table) for owner, table in self._tables.items() if owner}
        for owner in list(sizes):
            if sum(sizes.values()) <= self.budget:
                break
            del self._tables[owner]
            del sizes[owner]
