"""ADED's draft maker (Liu et al., 2024): Monte Carlo tree search over a cheap source."""

import math
from collections import Counter
from collections.abc import Sequence

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, Source
from forerun.errors import check_integer, check_number
from forerun.tree import MOST_NODES, DraftTree

_CHILDREN = 12


class MonteCarlo(Drafter):
    """Each search walks down by PUCT and is scored by its path's expected tokens. The most visited nodes are kept."""

    def __init__(self, source: Source, nodes: int, depth: int = 4, searches: int = 64, exploration: float = 4) -> None:
        self.parts, self._source = (source,), source
        self._nodes = check_integer("nodes", nodes, 1, MOST_NODES)
        self._depth = check_integer("depth", depth, 1, 32)
        self._searches = check_integer("searches", searches, 1, 10_000)
        self._exploration = check_number("exploration", exploration, 0, 1000)

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        return [self._search(request) for request in requests]

    def _search(self, request: DraftRequest) -> DraftTree:
        tree, visits = DraftTree(request.tokens[-1]), Counter[int]()
        priors: dict[int, dict[int, float]] = {}
        totals: dict[int, float] = {}
        for _ in range(self._searches):
            path = [0]
            while len(path) <= min(self._depth, request.depth_limit):
                node = path[-1]
                if node not in priors:
                    priors[node] = self._expand(request, tree, node)
                if not priors[node]:
                    break
                scale = self._exploration * math.sqrt(1 + visits[node])
                bounds = {
                    child: (totals.get(child, 0) + scale * prior) / (1 + visits[child])
                    for child, prior in priors[node].items()
                }
                path.append(max(bounds, key=bounds.__getitem__))
            score = sum(tree.acceptance[node] for node in path[1:]) / self._depth
            for node in path:
                visits[node] += 1
                totals[node] = totals.get(node, 0) + score
        kept = DraftTree(request.tokens[-1])
        kept.graft(tree, [node for node, _ in visits.most_common()[1:]], min(self._nodes, request.node_limit))
        return kept

    def _expand(self, request: DraftRequest, tree: DraftTree, node: int) -> dict[int, float]:
        ((tokens, chances, _),) = self._source.guess([DraftQuery(request, tree.branches[node])], _CHILDREN)
        return {
            tree.add(node, token, tree.acceptance[node] * chance, self._source.name): chance
            for token, chance in zip(tokens, chances, strict=True)
        }
