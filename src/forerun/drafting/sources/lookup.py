"""Prompt lookup: what followed the last time that the text ended like this."""

from dataclasses import dataclass, field

from forerun.drafting.base import DraftRequest, Guesses
from forerun.drafting.tables import TableSource, ending
from forerun.errors import check_integer
from forerun.tree import Branch

_EVEN_ODDS_LENGTH = 1.5  # a match of this length is taken to go on half of the time


@dataclass
class _Index:
    length: int = 0
    positions: dict[Branch, int] = field(default_factory=dict)  # of the token that last followed each n-gram


class Lookup(TableSource):
    name = "lookup"

    def __init__(self, shortest: int = 2, longest: int = 4) -> None:
        shortest = check_integer("shortest", shortest, 1, 16)
        longest = check_integer("longest", longest, shortest, 16)
        self._sizes = range(longest, shortest - 1, -1)
        self._indexes: dict[DraftRequest, _Index] = {}

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        position, chance = self.find(request, branch)
        return Guesses([request.tokens[position]], [chance]) if position else Guesses()

    def find(self, request: DraftRequest, branch: Branch) -> tuple[int, float]:
        """The position of the token to copy, or 0, and the chance that the match goes on."""
        tokens = request.tokens
        index = self._indexes.setdefault(request, _Index())
        for end in range(index.length, len(tokens)):
            for size in self._sizes:
                if size <= end:
                    index.positions[tuple(tokens[end - size : end])] = end
        index.length = len(tokens)
        text = ending(request, branch, self._sizes[0])
        for size in self._sizes:
            position = index.positions.get(text[-size:])
            if position and size <= len(text):
                return position, size / (size + _EVEN_ODDS_LENGTH)
        return 0, 0.0

    def finish(self, request: DraftRequest) -> None:
        self._indexes.pop(request, None)
