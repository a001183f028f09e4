"""Chains that go by the drafter's confidence, as the self-drafting papers' do."""

from collections.abc import Sequence

from forerun.drafting.base import DraftQuery, DraftRequest, Guesses, Source, Step
from forerun.drafting.growth.chain import Chain
from forerun.errors import ForerunError, check_integer, check_number
from forerun.tree import DraftTree, Drawn

_NUDGE = 0.001
_CONFIDENCES = (0.5, 0.8, 0.95)


class AdaptiveChain(Chain):
    """Draft & Verify's exit (Zhang et al., 2023): `confidence` moves so that `aim` of the guesses are accepted."""

    learns = True

    def __init__(self, sources: list[Source], length: int, confidence: float = 0.6, aim: float = 0.9) -> None:
        super().__init__(sources, length, confidence)
        self._aim = self._accepted = check_number("aim", aim, 0, 1)

    def fixed_plan(self) -> None:
        """Its length depends on the guesses."""

    def observe(self, step: Step) -> None:
        super().observe(step)
        for outcome in step.outcomes:
            if drafted := len(outcome.tree) - 1:
                self._accepted = (self._accepted + (len(outcome.tree.path(outcome.said)) - 1) / drafted) / 2
                change = _NUDGE if self._accepted < self._aim else -_NUDGE * (drafted < self._length)
                self._confidence = min(1, max(0, self._confidence + change))


class FannedChain(Chain):
    """SWIFT's tree (Xia et al., 2024): a chain with rivals beside each token, the more the less sure it is.

    `widths` are for a likeliest token whose probability is up to 0.5, 0.8, 0.95 and 1.
    """

    def __init__(self, source: Source, length: int, widths: list[int], confidence: float = 0.8) -> None:
        super().__init__([source], length, confidence)
        self._widths = [check_integer("a width", width, 1, 64) for width in widths]
        if len(widths) != 1 + len(_CONFIDENCES):
            raise ForerunError(f"widths must be {1 + len(_CONFIDENCES)} numbers, not {len(widths)}")

    @property
    def drawn(self) -> Drawn:
        return "selected" if self._sources[0].samples else "ranked"

    def fixed_plan(self) -> None:
        """Its shape depends on the guesses."""

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        trees, (source,) = super().propose(requests), self._sources
        for request, tree in zip(requests, trees, strict=True):
            queries = [DraftQuery(request, branch) for branch in tree.branches[:-1]]
            for node, guesses in enumerate(source.guess(queries, max(self._widths))):
                width = self._width(queries[node], guesses) if guesses.tokens else 0
                for token, chance in zip(guesses.tokens[:width], guesses.chances, strict=False):
                    if tree.child(node, token) is None and len(tree) <= request.node_limit:
                        tree.add(node, token, tree.acceptance[node] * chance, source.name)
        return trees

    def _width(self, query: DraftQuery, guesses: Guesses) -> int:
        highest = self._sources[0].confidence(query, guesses).highest
        return self._widths[sum(highest > level for level in _CONFIDENCES)]
