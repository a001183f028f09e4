"""Input-guided Aggressive Decoding (Sun et al., 2021), for answers that rewrite their input."""

from forerun.drafting.base import DraftRequest, Guesses
from forerun.drafting.tables import TableSource
from forerun.tree import Branch

_LONGEST_SUFFIX = 32  # a suffix that is still ambiguous at this length is given up
_START = -1  # stands before both texts, so that the first draft is the whole input
_CHANCE = 0.9  # a rewrite keeps most of its input


class InputCopy(TableSource):
    """Copies from the one place in the input where a suffix of the answer occurs, and is silent while there is none."""

    name = "input-copy"

    def __init__(self) -> None:
        self._inputs: dict[DraftRequest, tuple[list[int], dict[int, list[int]]]] = {}

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        text, places = self._inputs.get(request) or self._index(request)
        begin = max(request.prompt_length, len(request.tokens) - _LONGEST_SUFFIX)
        answer = [_START, *request.tokens[begin:], *branch][-_LONGEST_SUFFIX:]
        ends = places.get(answer[-1], [])
        for back in range(1, len(answer)):
            if len(ends) <= 1:
                break
            ends = [end for end in ends if end >= back and text[end - back] == answer[-1 - back]]
        return Guesses([text[ends[0] + 1]], [_CHANCE]) if len(ends) == 1 else Guesses()

    def finish(self, request: DraftRequest) -> None:
        self._inputs.pop(request, None)

    def _index(self, request: DraftRequest) -> tuple[list[int], dict[int, list[int]]]:
        """The input, and the places in it of each token that something follows."""
        encoded = request.attachment.tokens if request.attachment else ()
        text = [_START, *(encoded or request.tokens[: request.prompt_length])]
        places: dict[int, list[int]] = {}
        for place, token in enumerate(text[:-1]):
            places.setdefault(token, []).append(place)
        return self._inputs.setdefault(request, (text, places))
