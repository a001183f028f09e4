"""ADED's draft maker (Liu et al., 2024): Monte Carlo tree search over a cheap source."""

import math
from collections import Counter
from collections.abc import Sequence

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, Source
from forerun.errors import check_integer, check_number
from forerun.tree import MOST_NODES, DraftTree

_CHILDREN = 12  # as many as the table of trigrams keeps for each context


class _Search:
    """One request's tree of all the guesses so far, with the statistics of each node."""

    def __init__(self, request: DraftRequest) -> None:
        self.request = request
        self.tree = DraftTree(request.tokens[-1])
        self.visits = Counter[int]()
        self.total_scores: dict[int, float] = {}
        self.priors: dict[int, dict[int, float]] = {}  # the chance of each child of each expanded node


class MonteCarlo(Drafter):
    """Each search walks down by PUCT and is scored by its path's expected tokens. The most visited nodes are kept."""

    def __init__(self, source: Source, nodes: int, depth: int = 4, searches: int = 64, exploration: float = 4) -> None:
        self.parts = (source,)
        self._source = source
        self._nodes = check_integer("nodes", nodes, 1, MOST_NODES)
        self._depth = check_integer("depth", depth, 1, 32)
        self._searches = check_integer("searches", searches, 1, 10_000)
        self._exploration = check_number("exploration", exploration, 0, 1000)

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        return [self._draft(request) for request in requests]

    def _draft(self, request: DraftRequest) -> DraftTree:
        search = _Search(request)
        for _ in range(self._searches):
            path = self._walk_down(search)
            score = sum(search.tree.acceptance[node] for node in path[1:]) / self._depth
            for node in path:
                search.visits[node] += 1
                search.total_scores[node] = search.total_scores.get(node, 0) + score
        most_visited = [node for node, _ in search.visits.most_common()[1:]]  # the first is the root
        kept = DraftTree(request.tokens[-1])
        kept.graft(search.tree, most_visited, min(self._nodes, request.node_limit))
        return kept

    def _walk_down(self, search: _Search) -> list[int]:
        """The path from the root that takes the highest upper bound at each node, expanding nodes on the way."""
        path = [0]
        while len(path) <= min(self._depth, search.request.depth_limit):
            node = path[-1]
            if node not in search.priors:
                search.priors[node] = self._expand(search.request, search.tree, node)
            if not search.priors[node]:
                break
            scale = self._exploration * math.sqrt(1 + search.visits[node])
            bounds = {
                child: (search.total_scores.get(child, 0) + scale * prior) / (1 + search.visits[child])
                for child, prior in search.priors[node].items()
            }
            path.append(max(bounds, key=bounds.__getitem__))
        return path

    def _expand(self, request: DraftRequest, tree: DraftTree, node: int) -> dict[int, float]:
        (guesses,) = self._source.guess([DraftQuery(request, tree.branches[node])], _CHILDREN)
        return {
            tree.add(node, token, tree.acceptance[node] * chance, self._source.name): chance
            for token, chance in zip(guesses.tokens, guesses.chances, strict=True)
        }
