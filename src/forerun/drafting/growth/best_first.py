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
        self.parts = (source,)
        self._source = source
        self._nodes = check_integer("nodes", nodes, 1, MOST_NODES)
        self._depth = check_integer("depth", depth, 1, MOST_NODES)
        self._width = check_integer("width", width, 1, MOST_NODES)
        self._children = check_integer("children", children, 1, 64)
        self._layered = layered
        self._min_gain = check_number("min_gain", min_gain, 0, MOST_NODES)

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        searches = [
            _Search(request, min(self._nodes, request.node_limit), min(self._depth, request.depth_limit))
            for request in requests
        ]
        while growing := [search for search in searches if search.frontier]:
            self._expand_frontiers(growing)
            for search in growing:
                self._choose_frontier(search)
        trees = roots(requests)
        for tree, search in zip(trees, searches, strict=True):
            tree.graft(search.tree, search.tree.likeliest(search.nodes), search.nodes)
        return trees

    def _expand_frontiers(self, searches: Sequence["_Search"]) -> None:
        """One call to the source serves the whole batch."""
        work = [(search, node) for search in searches for node in search.frontier]
        queries = [DraftQuery(search.request, search.tree.branches[node]) for search, node in work]
        for (search, node), guesses in zip(work, self._source.guess(queries, self._children), strict=True):
            search.expanded.add(node)
            for token, chance in zip(guesses.tokens, guesses.chances, strict=True):
                search.tree.add(node, token, search.tree.acceptance[node] * min(1, chance), self._source.name)

    def _choose_frontier(self, search: "_Search") -> None:
        tree = search.tree
        kept = tree.likeliest(search.nodes)
        expected_tokens = sum(tree.acceptance[node] for node in kept)
        gain = expected_tokens - search.expected_tokens
        search.expected_tokens = expected_tokens
        if self._min_gain and gain <= self._min_gain:
            search.frontier = []
            return
        least_depth = len(tree.branches[search.frontier[0]]) + 1 if self._layered else 0
        candidates = [
            node
            for node in kept[: search.nodes - 1]  # the last node's children could not be kept
            if node not in search.expanded and least_depth <= len(tree.branches[node]) < search.depth
        ]
        search.frontier = candidates[: self._width]


class _Search:
    """One request's tree of all the guesses so far, of which the `nodes` likeliest will be kept."""

    def __init__(self, request: DraftRequest, nodes: int, depth: int) -> None:
        self.request = request
        self.nodes = nodes
        self.depth = depth
        self.tree = DraftTree(request.tokens[-1])
        self.frontier = [0]  # the nodes to expand in the next round
        self.expanded: set[int] = set()
        self.expected_tokens = 0.0
