"""Fills a tree whose shape is known beforehand."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, FixedPlan, Guesses, Ranks, Source, roots
from forerun.errors import ForerunError, check_integer
from forerun.tree import MOST_NODES, DraftTree, Drawn, Draws


class _Place(NamedTuple):
    """A node of a request's tree, and where it stands in the shape."""

    request: DraftRequest
    tree: DraftTree
    node: int
    ranks: list[Ranks]  # a token that was drawn twice stands in two places of the shape


class FixedTree(Drafter):
    """`paths` names nodes by rank: [0, 1] is the second guess after the first. Their ancestors are implied.

    From a source that samples, children are drawn in turn, with `replacement` or without.
    """

    def __init__(self, source: Source, paths: list[list[int]], replacement: bool = False) -> None:
        self.parts = (source,)
        self._source = source
        self._replacement = replacement
        ranks = [tuple(check_integer("a rank", rank, 0, 63) for rank in path) for path in paths]
        self.shape = sorted({path[:depth] for path in ranks for depth in range(1, len(path) + 1)})
        if len(self.shape) > MOST_NODES:
            raise ForerunError(f"the tree has {len(self.shape)} nodes: the most is {MOST_NODES}")
        self._children: dict[Ranks, list[int]] = {}  # the ranks below each path
        for path in self.shape:
            self._children.setdefault(path[:-1], []).append(path[-1])
        self._count = 1 + max(path[-1] for path in self.shape)  # the guesses that a query must give

    @property
    def drawn(self) -> Drawn:
        if not self._source.samples:
            return "ranked"
        if self._count == 1:
            return "reused" if self._source.reuses_draws else "single"
        if self._source.reuses_draws:
            return "selected"
        return "independent" if self._replacement else "distinct"

    def keep_to_chains(self) -> None:
        if self._source.samples:  # choosing a line afterwards would lose the draws
            self._children = {path: ranks[:1] for path, ranks in self._children.items()}

    def fixed_plan(self) -> FixedPlan:
        return FixedPlan(self._source, self.shape)

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        trees = roots(requests)
        layer = [_Place(request, tree, 0, [()]) for request, tree in zip(requests, trees, strict=True)]
        while parents := [place for place in layer if self._can_grow(place)]:
            queries = [DraftQuery(place.request, place.tree.branches[place.node]) for place in parents]
            layer = []
            for place, guesses in zip(parents, self._source.guess(queries, self._count), strict=True):
                layer += self._add_children(place, guesses)
        return trees

    def _can_grow(self, place: _Place) -> bool:
        return bool(self._paths_below(place)) and len(place.ranks[0]) < place.request.depth_limit

    def _paths_below(self, place: _Place) -> list[Ranks]:
        return [(*path, rank) for path in place.ranks for rank in self._children.get(path, ())]

    def _add_children(self, place: _Place, guesses: Guesses) -> list[_Place]:
        request, tree, node, _ = place
        # How many to draw is settled first, since some rules need that not to depend on the tokens.
        paths = self._paths_below(place)[: request.node_limit + 1 - len(tree)]
        children: dict[int, _Place] = {}  # by token
        for path, (token, chance) in zip(paths, self._fill(place, paths, guesses), strict=False):
            if token not in children:
                child = tree.add(node, token, tree.acceptance[node] * chance, self._source.name)
                children[token] = _Place(request, tree, child, [])
            children[token].ranks.append(path)
        return list(children.values())

    def _fill(self, place: _Place, paths: list[Ranks], guesses: Guesses) -> list[tuple[int, float]]:
        """A token and its chance for each path, as far as there are any. Draws are recorded in the tree."""
        tokens, chances, draft_probs = guesses
        if draft_probs is None:
            ranks = [path[-1] for path in paths]
            return [(tokens[rank], chances[rank]) for rank in ranks if rank < len(tokens)]
        if not paths:
            return []
        draws = Draws(draft_probs, [tokens[0]], distinct=not self._replacement)
        place.tree.draws[place.node] = draws
        while len(draws.tokens) < len(paths):
            weights = draws.remaining()
            if not weights.any():
                break
            draws.tokens.append(place.request.sampler.dice.pick(weights))
        return [(token, float(draft_probs[token])) for token in draws.tokens]
