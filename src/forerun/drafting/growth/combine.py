"""Drafters that make one tree out of several drafters' trees."""

from collections.abc import Sequence
from statistics import fmean

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, Source, roots
from forerun.errors import ForerunError, check_integer
from forerun.tree import DraftTree


class Merge(Drafter):
    """The union of the trees, with common prefixes shared.

    With `prune`, a later drafter's branch stays only if its first token is among that many best guesses of the first
    drafter's source (RASD; Quan et al., 2025).
    """

    def __init__(self, drafters: list[Drafter], prune: int = 0) -> None:
        self.parts = self._drafters = drafters
        self._prune = check_integer("prune", prune, 0, 1024)
        self._pruner = next((part for part in drafters[0].walk() if isinstance(part, Source)), None)
        if prune and self._pruner is None:
            raise ForerunError("prune needs a first drafter with a source")

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        merged = roots(requests)
        for place, drafter in enumerate(self._drafters):
            for request, union, tree in zip(requests, merged, drafter.propose(requests), strict=True):
                nodes = list(range(1, len(tree)))
                if place > 0 and self._prune and self._pruner:
                    (likely,) = self._pruner.guess([DraftQuery(request, ())], self._prune)
                    nodes = [node for node in nodes if tree.branches[node][0] in likely.tokens]
                union.graft(tree, nodes, request.node_limit)
        return merged


class Route(Drafter):
    """Verifies only the tree whose nodes have the highest mean confidence (TAPS; Zbib et al., 2026)."""

    def __init__(self, drafters: list[Drafter]) -> None:
        self.parts = self._drafters = drafters

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        chosen = roots(requests)
        proposals = [drafter.propose(requests) for drafter in self._drafters]
        for tree, *offers in zip(chosen, *proposals, strict=True):
            best = max(offers, key=lambda offer: fmean(offer.acceptance[1:] or [0]))
            tree.graft(best, range(1, len(best)), len(best))
        return chosen
