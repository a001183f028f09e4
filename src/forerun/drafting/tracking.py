"""Follows an output through a prediction of it, and finds the place again after they part."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from forerun.tree import Branch

_SURE_RUN = 3  # a match this long is seldom an accident
_LONGEST_NGRAM = 6  # enough to tell apart most places that a shorter match would confuse
_NGRAM_SIZES = (_LONGEST_NGRAM, _SURE_RUN, 2, 1)
_BACKWARD_COST = 4  # edits skip ahead more often than they go back


class Place(NamedTuple):
    """Where an output stands in the prediction."""

    position: int = 0  # of the token that should come next
    run: int = 0  # the tokens that have matched just before it
    anchor: int = 0  # where the last sure run ended
    ending: Branch = ()  # the output's last tokens


class Tracker:
    def __init__(self, prediction: Sequence[int]) -> None:
        self.prediction = prediction
        self._positions: dict[Branch, list[int]] = {}  # of the tokens that follow each n-gram
        for size in _NGRAM_SIZES:
            for end in range(size, len(prediction) + 1):
                self._positions.setdefault(tuple(prediction[end - size : end]), []).append(end)

    def advance(self, place: Place, token: int) -> Place:
        """The place after one more token of output. It jumps if some other place matches better than this run."""
        position, run, anchor, ending = place
        ending = (*ending, token)[-_LONGEST_NGRAM:]
        matches = position < len(self.prediction) and self.prediction[position] == token
        run = run + 1 if matches else 0
        position += 1  # failing anything better, one token has replaced another
        for size in _NGRAM_SIZES:
            if run < size <= len(ending) and ending[-size:] in self._positions:
                position = _nearest(self._positions[ending[-size:]], anchor)
                run = size
                break
        if run >= _SURE_RUN:
            anchor = position
        return Place(position, run, anchor, ending)

    def count_matched(self, output: Sequence[int]) -> int:
        """How many tokens of the prediction the output has too: from its start, or in runs of three or more."""
        place = Place()
        matched = set[int]()  # positions in the prediction
        counted = 0  # tokens of the output
        for length, token in enumerate(output, 1):
            place = self.advance(place, token)
            matches_from_start = place.run == place.position == length
            if place.run >= _SURE_RUN or matches_from_start:
                new = min(place.run, length - counted)
                matched.update(range(place.position - new, place.position))
                counted = length
        return len(matched)


def _nearest(positions: list[int], anchor: int) -> int:
    """`positions` is sorted."""
    after = bisect_left(positions, anchor)
    neighbours = positions[max(0, after - 1) : after + 1]
    return min(neighbours, key=lambda position: max(position - anchor, _BACKWARD_COST * (anchor - position)))
