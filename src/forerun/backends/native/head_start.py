"""Lets the target's pass go on from an early exit's work, so that verifying repeats none of it.

An early exit computes the model's own bits. So its scratch fork has the right KV for the first layers of each draft
node, and the target's cache can take the fork's pages in place of its own.
"""

from weakref import WeakKeyDictionary

import numpy as np

from forerun.backends.base import Cache, Rows
from forerun.tree import Floats


class HeadStarts:
    def __init__(self) -> None:
        # For each fork, the states of each pass, [exit + 1, rows, width], by its first node.
        self._passes: WeakKeyDictionary[Cache, dict[int, Floats]] = WeakKeyDictionary()

    def record(self, fork: Cache, states: Floats | None) -> None:
        """Call it before a pass's nodes become pending. `states` is None for a pass that was no early exit."""
        passes = self._passes.setdefault(fork, {})
        passes.pop(len(fork.pending_tokens), None)
        if states is not None:
            passes[len(fork.pending_tokens)] = states

    def take(self, item: Rows) -> Floats | None:
        """The states of as many of the item's first rows as a fork has computed, if any has.

        The item's cache then has that fork's pages, which hold the same committed tokens.
        """
        cache = item.cache
        if cache.pending_tokens:
            return None
        for fork in cache.scratch_forks:
            states = self._states_of(fork) if fork.is_open else None
            rows = _rows_in_common(fork, item)
            if states is not None and rows:
                del self._passes[fork]
                cache.pages, fork.pages = fork.pages, cache.pages
                return states[:, :rows]
        return None

    def _states_of(self, fork: Cache) -> Floats | None:
        """Of all its pending nodes, if they all came from the same early exit."""
        passes = self._passes.get(fork, {})
        parts: list[Floats] = []
        node = 0
        while node < len(fork.pending_tokens):
            if node not in passes or (parts and len(passes[node]) != len(parts[0])):
                return None
            parts.append(passes[node])
            node += passes[node].shape[1]
        return np.concatenate(parts, axis=1) if parts else None


def _rows_in_common(fork: Cache, item: Rows) -> int:
    nodes = zip(fork.pending_tokens, fork.pending_parents, strict=True)
    rows = zip(item.tokens, item.parents, strict=True)
    count = 0
    for node, row in zip(nodes, rows, strict=False):
        if node != row:
            break
        count += 1
    return count
