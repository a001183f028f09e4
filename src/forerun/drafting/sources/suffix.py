"""Longest-suffix matching, with counts, over the request's own text and earlier requests."""

from collections.abc import Sequence

import numpy as np

from forerun import _core
from forerun.drafting.base import DraftRequest, Guesses
from forerun.drafting.owners import PerOwner
from forerun.drafting.tables import TableSource, ending, ranked
from forerun.errors import check_choice, check_integer
from forerun.stored import Arrays
from forerun.tree import Branch

# The odds that a match goes on, by its length: about one in five for one token, and nine in ten for sixteen.
_ODDS = [0.25 * length**1.3 for length in range(_core.LONGEST_MATCH + 1)]
_HISTORY_WEIGHT = 0.5
_SEPARATOR = -1
_SLOT_BYTES = 64  # of an index: a token, and a head and a link at each of five levels
_LEAST_SLOTS = 256
_GROWTH = 4  # so that tokens are indexed again seldom, and few hashes collide


def match_weight(length: int, count: int) -> float:
    return float(_ODDS[length] * count**0.7)


class _GrowingIndex:
    """A suffix index of the latest `capacity` tokens, which takes memory only as they come."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.slots = min(capacity, _LEAST_SLOTS)
        self.index = _core.SuffixIndex(self.slots)

    def append(self, tokens: Sequence[int]) -> None:
        needed = self.index.appended() + len(tokens)
        if self.slots < min(needed, self._capacity):
            slots = min(self._capacity, max(_GROWTH * self.slots, 1 << needed.bit_length()))
            larger = _core.SuffixIndex(slots)
            larger.append(self.index.tokens())
            self.index, self.slots = larger, slots
        self.index.append(tokens)


class Suffix(TableSource):
    tables: PerOwner[_GrowingIndex]

    def __init__(self, scope: str = "both", capacity: int = 2**17) -> None:
        self._scope = check_choice("scope", scope, ("request", "history", "both"))
        self.name = "history" if scope == "history" else "suffix"
        self._capacity = check_integer("capacity", capacity, 64, 2**24)
        self._own: dict[DraftRequest, _GrowingIndex] = {}
        self.tables = PerOwner(lambda: _GrowingIndex(capacity), lambda history: history.slots * _SLOT_BYTES)

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        text = ending(request, branch, _core.LONGEST_MATCH)
        weights: dict[int, float] = {}
        if self._scope != "history":
            encoded = request.attachment.tokens if request.attachment else ()
            if (own := self._own.get(request)) is None:
                own = self._own[request] = _GrowingIndex(min(self._capacity, len(encoded) + request.longest))
                own.append(encoded)
            if (indexed := own.index.appended() - len(encoded)) < len(request.tokens):
                own.append(request.tokens[indexed:])
            weights = {token: match_weight(length, count) for token, length, count in own.index.followers(text)}
        if (history := self.tables.get(request.owner)) is not None:
            for token, length, count in history.index.followers(text):
                if token < request.sampler.vocab_size:
                    weights[token] = weights.get(token, 0) + _HISTORY_WEIGHT * match_weight(length, count)
        return ranked(weights, 1 + sum(weights.values()))

    def finish(self, request: DraftRequest) -> None:
        self._own.pop(request, None)
        if self._scope != "request":
            self.tables[request.owner].append([*request.tokens, _SEPARATOR])

    def learned(self) -> Arrays:
        history = self.tables.get("")
        return {} if history is None else {"tokens": np.array(history.index.tokens(), np.int32)}

    def restore(self, arrays: Arrays) -> None:
        if self._scope != "request":
            self.tables[""].append(arrays["tokens"].tolist())
