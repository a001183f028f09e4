"""Multi-sample consensus (Li et al., 2025): the samples of one prompt draft for each other."""

from forerun import _core
from forerun.drafting.base import DraftRequest, Guesses
from forerun.drafting.sources.suffix import match_weight
from forerun.drafting.tables import TableSource, ending, ranked
from forerun.tree import Branch

_CAPACITY = 2048  # samples run abreast, so a sibling's latest tokens are the ones that match
_LEAD_IN = 4  # tokens of the prompt, which match a sibling's first words


class Consensus(TableSource):
    """Each sibling votes for what followed the longest match in its own text."""

    name = "consensus"
    occasional = True

    def __init__(self) -> None:
        self._indexes: dict[DraftRequest, list[_core.SuffixIndex]] = {}

    def serves(self, request: DraftRequest) -> bool:
        return bool(request.siblings)

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        if request not in self._indexes:
            self._indexes[request] = [_core.SuffixIndex(_CAPACITY) for _ in request.siblings]
        text = ending(request, branch, _core.LONGEST_MATCH)
        start = max(0, request.prompt_length - _LEAD_IN)
        weights: dict[int, float] = {}
        for sibling, index in zip(request.siblings, self._indexes[request], strict=True):
            indexed = start + index.appended()
            if indexed < len(sibling):
                index.append(sibling[indexed:])
            for token, length, count in index.followers(text):
                weights[token] = weights.get(token, 0) + match_weight(length, count)
        # The siblings' votes are not independent, so the weight of "none of these" grows with their number.
        return ranked(weights, len(request.siblings) ** 0.5 + sum(weights.values()))

    def finish(self, request: DraftRequest) -> None:
        self._indexes.pop(request, None)
