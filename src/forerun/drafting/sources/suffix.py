"""Longest-suffix matching, with counts, over the request's own text and earlier requests."""

import numpy as np

from forerun import _core
from forerun.drafting.base import Guesses, Subject
from forerun.drafting.owners import PerOwner
from forerun.drafting.tables import TableSource, ending, ranked
from forerun.errors import check_choice, check_integer
from forerun.stored import Arrays
from forerun.tree import Branch

# The odds that a match goes on, by its length: about one in five for one token, and nine in ten for sixteen.
_ODDS = [0.25 * length**1.3 for length in range(_core.LONGEST_MATCH + 1)]
_HISTORY_WEIGHT = 0.5
_SEPARATOR = -1


def match_weight(length: int, count: int) -> float:
    return float(_ODDS[length] * count**0.7)


class Suffix(TableSource):
    def __init__(self, scope: str = "both", capacity: int = 2**17) -> None:
        self._scope = check_choice("scope", scope, ("request", "history", "both"))
        self.name = "history" if scope == "history" else "suffix"
        self._capacity = check_integer("capacity", capacity, 64, 2**24)
        self._own: dict[Subject, _core.SuffixIndex] = {}
        self._histories = PerOwner(lambda: _core.SuffixIndex(capacity))

    def look_up(self, subject: Subject, branch: Branch) -> Guesses:
        text = ending(subject, branch, _core.LONGEST_MATCH)
        weights: dict[int, float] = {}
        if self._scope != "history":
            encoded = subject.attachment.tokens if subject.attachment else ()
            if (own := self._own.get(subject)) is None:
                own = self._own[subject] = _core.SuffixIndex(min(self._capacity, len(encoded) + subject.longest))
                own.append(encoded)
            if (indexed := own.appended() - len(encoded)) < len(subject.tokens):
                own.append(subject.tokens[indexed:])
            weights = {token: match_weight(length, count) for token, length, count in own.followers(text)}
        if (history := self._histories.get(subject.owner)) is not None:
            for token, length, count in history.followers(text):
                if token < subject.sampler.vocab_size:
                    weights[token] = weights.get(token, 0) + _HISTORY_WEIGHT * match_weight(length, count)
        return ranked(weights, 1 + sum(weights.values()))

    def finish(self, subject: Subject) -> None:
        self._own.pop(subject, None)
        if self._scope != "request":
            self._histories[subject.owner].append([*subject.tokens, _SEPARATOR])

    def learned(self) -> Arrays:
        history = self._histories.get("")
        return {} if history is None else {"tokens": np.array(history.tokens(), np.int32)}

    def restore(self, arrays: Arrays) -> None:
        if self._scope != "request":
            self._histories[""].append(arrays["tokens"].tolist())
