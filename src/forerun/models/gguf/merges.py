"""The pairs of pieces that BPE joins, with the first to be joined first."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

Pair = tuple[str, str]


class Merges(Protocol):
    def every(self) -> list[Pair]: ...

    def making(self, pieces: Collection[str]) -> list[Pair]:
        """Only those that make one of the `pieces` out of two others."""


class ListedMerges:
    """The file lists them, each as two pieces with a space between."""

    def __init__(self, listed: Sequence[str], ids: Mapping[str, int]) -> None:
        self._listed = listed
        self._ids = ids

    def every(self) -> list[Pair]:
        pairs = []
        for merge in self._listed:
            left, _, right = merge.partition(" ")
            if left + right not in self._ids:  # the library would panic
                raise ValueError(f"the merge of {left!r:.40} and {right!r:.40} is not a token")
            pairs.append((left, right))
        return pairs

    def making(self, pieces: Collection[str]) -> list[Pair]:
        wanted = {f"{left} {right}": (left, right) for left, right in _splits(pieces, pieces)}
        if not wanted:
            return []
        return [wanted[merge] for merge in filter(wanted.__contains__, self._listed)]


class ScoredMerges:
    """SentencePiece joins the two neighbours that make the best piece, so each way to split a piece is a merge."""

    def __init__(self, scores: Sequence[float], ids: Mapping[str, int], never_made: Collection[int]) -> None:
        self._scores = scores
        self._ids = ids
        self._never_made = never_made

    def every(self) -> list[Pair]:
        return self.making(self._ids)

    def making(self, pieces: Collection[str]) -> list[Pair]:
        made = [piece for piece in pieces if self._ids[piece] not in self._never_made]
        return _splits(sorted(made, key=self._rank), pieces)

    def _rank(self, piece: str) -> tuple[float, int]:
        token = self._ids[piece]
        return -self._scores[token], token


def _splits(pieces: Iterable[str], known: Collection[str]) -> list[Pair]:
    """Each way to cut a piece into two known ones."""
    return [
        (piece[:at], piece[at:])
        for piece in pieces
        for at in range(1, len(piece))
        if piece[:at] in known and piece[at:] in known
    ]
