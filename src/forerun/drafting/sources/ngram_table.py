"""A bounded table from n-grams to weighted next tokens."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from forerun.drafting.owners import PerOwner
from forerun.errors import check_integer
from forerun.stored import Arrays
from forerun.tree import Branch

# Python takes at most this much for an entry, and for each weight in it.
_KEY_BYTES = 400
_WEIGHT_BYTES = 120
_MOST_WEIGHT = 1e9  # more means a damaged file


class Entry(NamedTuple):
    seen: int
    weights: dict[int, float]


class NgramTable:
    """When it is full, the n-gram that was written longest ago goes."""

    def __init__(self, capacity: int, width: int, vocab_size: int) -> None:
        self._capacity = capacity
        self._width = width
        self._vocab_size = vocab_size
        self._entries: OrderedDict[Branch, Entry] = OrderedDict()
        self.get = self._entries.get

    def __len__(self) -> int:
        return len(self._entries)

    def put(self, key: Branch, seen: int, weights: dict[int, float]) -> None:
        if len(weights) > self._width:  # of equal weights, the newest stays
            heaviest = sorted(weights, key=weights.__getitem__)[-self._width :]
            weights = {token: weights[token] for token in heaviest}
        self._entries[key] = Entry(seen, weights)
        self._entries.move_to_end(key)
        if len(self._entries) > self._capacity:
            self._entries.popitem(last=False)

    def as_arrays(self) -> Arrays:
        entries = self._entries.values()
        sizes = [(len(key), len(entry.weights), entry.seen) for key, entry in self._entries.items()]
        return {
            "sizes": np.array(sizes, np.int32).reshape(-1, 3),
            "keys": np.array([token for key in self._entries for token in key], np.int32),
            "tokens": np.array([token for entry in entries for token in entry.weights], np.int32),
            "weights": np.array([weight for entry in entries for weight in entry.weights.values()], np.float32),
        }

    def load(self, arrays: Arrays) -> None:
        """Adds the entries that `as_arrays` gave, without any token or weight that is out of range."""
        keys = arrays["keys"].tolist()
        pairs = list(zip(arrays["tokens"].tolist(), arrays["weights"].tolist(), strict=True))
        key_start = 0
        pairs_start = 0
        for key_size, pair_count, seen in arrays["sizes"].tolist():
            weights = {
                token: weight
                for token, weight in pairs[pairs_start : pairs_start + pair_count]
                if 0 <= token < self._vocab_size and 0 < weight < _MOST_WEIGHT
            }
            self.put(tuple(keys[key_start : key_start + key_size]), max(1, seen), weights)
            key_start += key_size
            pairs_start += pair_count


def ngram_tables(capacity: int, width: int, vocab_size: int) -> PerOwner[NgramTable]:
    check_integer("capacity", capacity, 1, 2**24)
    entry_bytes = _KEY_BYTES + width * _WEIGHT_BYTES
    return PerOwner(lambda: NgramTable(capacity, width, vocab_size), lambda table: len(table) * entry_bytes)
