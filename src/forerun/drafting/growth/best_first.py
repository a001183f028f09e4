"""Grows a tree where the chance of acceptance is highest (EAGLE-2, OPT-Tree, DySpec)."""

from collections.abc import Sequence

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, Source, roots
from forerun.errors import check_integer, check_number
from forerun.tree import MOST_NODES, DraftTree


class BestFirst(Drafter):
    """Each round expands the `width` likeliest nodes that have no children, and the `nodes` likeliest are kept.

    With `layered`, a round expands the newest layer only. Growth ends when a round adds no more than `min_gain`
    expected tokens.
    """

    def __init__(
        self,
        source: Source,
        nodes: int,
        depth: int = 8,
        width: int = 4,
        children: int = 4,
        layered: bool = False,
        min_gain: float = 0,
    ) -> None:
        self.parts, self._source = (source,), source
        self._nodes = check_integer("nodes", nodes, 1, MOST_NODES)
        self._depth = check_integer("depth", depth, 1, MOST_NODES)
        self._width = check_integer("width", width, 1, MOST_NODES)
        self._children = check_integer("children", children, 1, 64)
        self._layered = layered
        self._min_gain = check_number("min_gain", min_gain, 0, MOST_NODES)

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        searches = [self._search(request) for request in requests]
        while work := [(search, node) for search in searches for node in search.frontier]:
            queries = [DraftQuery(search.request, search.tree.branches[node]) for search, node in work]
            for (search, node), guesses in zip(work, self._source.guess(queries, self._children), strict=True):
                search.expanded.add(node)
                for token, chance in zip(guesses.tokens, guesses.chances, strict=True):
                    search.tree.add(node, token, search.tree.acceptance[node] * min(1, chance), self._source.name)
            for search in searches:
                if search.frontier:
                    self._advance(search)
        trees = roots(requests)
        for tree, search in zip(trees, searches, strict=True):
            tree.graft(search.tree, search.tree.likeliest(search.nodes), search.nodes)
        return trees

    def _search(self, request: DraftRequest) -> "_Search":
        return _Search(request, min(self._nodes, request.node_limit), min(self._depth, request.depth_limit))

    def _advance(self, search: "_Search") -> None:
        tree, kept = search.tree, search.tree.likeliest(search.nodes)
        before, search.value = search.value, sum(tree.acceptance[node] for node in kept)
        shallowest = len(tree.branches[search.frontier[0]]) + 1 if self._layered else 0
        # The last node's children could not be kept.
        candidates = (node for node in kept[: search.nodes - 1] if node not in search.expanded)
        search.frontier = [n for n in candidates if shallowest <= len(tree.branches[n]) < search.depth][: self._width]
        if self._min_gain and search.value - before <= self._min_gain:
            search.frontier = []


class _Search:
    def __init__(self, request: DraftRequest, nodes: int, depth: int) -> None:
        self.request, self.nodes, self.depth = request, nodes, depth
        self.tree = DraftTree(request.tokens[-1])
        self.frontier = [0]
        self.expanded: set[int] = set()
        self.value = 0.0
