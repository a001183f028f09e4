"""Fills a tree whose shape is known beforehand."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, FixedPlan, Guesses, Ranks, Source, roots
from forerun.errors import ForerunError, check_integer
from forerun.tree import MOST_NODES, DraftTree, Drawn, Draws


class _Place(NamedTuple):
    request: DraftRequest
    tree: DraftTree
    node: int
    ranks: list[Ranks]  # a token that was drawn twice stands in two places of the shape


class FixedTree(Drafter):
    """`paths` names nodes by rank: [0, 1] is the second guess after the first. Their ancestors are implied.

    From a source that samples, children are drawn in turn, with `replacement` or without.
    """

    def __init__(self, source: Source, paths: list[list[int]], replacement: bool = False) -> None:
        self.parts, self._source, self._replacement = (source,), source, replacement
        ranks = [tuple(check_integer("a rank", rank, 0, 63) for rank in path) for path in paths]
        self.shape = sorted({path[:depth] for path in ranks for depth in range(1, len(path) + 1)})
        if len(self.shape) > MOST_NODES:
            raise ForerunError(f"the tree has {len(self.shape)} nodes: the most is {MOST_NODES}")
        self._children: dict[Ranks, list[int]] = {}
        for path in self.shape:
            self._children.setdefault(path[:-1], []).append(path[-1])
        self._count = 1 + max(path[-1] for path in self.shape)

    @property
    def drawn(self) -> Drawn:
        if not self._source.samples:
            return "ranked"
        if self._count == 1:
            return "reused" if self._source.reuses_draws else "single"
        return "selected" if self._source.reuses_draws else "independent" if self._replacement else "distinct"

    def keep_to_chains(self) -> None:
        if self._source.samples:  # choosing a line afterwards would lose the draws
            self._children = {path: ranks[:1] for path, ranks in self._children.items()}

    def fixed_plan(self) -> FixedPlan:
        return FixedPlan(self._source, self.shape)

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        trees = roots(requests)
        layer = [_Place(request, tree, 0, [()]) for request, tree in zip(requests, trees, strict=True)]
        while parents := [at for at in layer if self._below(at) and len(at.ranks[0]) < at.request.depth_limit]:
            answers = self._source.guess(
                [DraftQuery(at.request, at.tree.branches[at.node]) for at in parents], self._count
            )
            layer = [child for at, guesses in zip(parents, answers, strict=True) for child in self._add(at, guesses)]
        return trees

    def _below(self, at: _Place) -> list[Ranks]:
        return [(*path, rank) for path in at.ranks for rank in self._children.get(path, ())]

    def _add(self, at: _Place, guesses: Guesses) -> list[_Place]:
        (request, tree, node, _), children = at, dict[int, _Place]()
        # How many to draw is settled first, since some rules need that not to depend on the tokens.
        paths = self._below(at)[: request.node_limit + 1 - len(tree)]
        for path, (token, chance) in zip(paths, self._fill(at, paths, guesses), strict=False):
            if token not in children:
                child = tree.add(node, token, tree.acceptance[node] * chance, self._source.name)
                children[token] = _Place(request, tree, child, [])
            children[token].ranks.append(path)
        return list(children.values())

    def _fill(self, at: _Place, paths: list[Ranks], guesses: Guesses) -> Iterator[tuple[int, float]]:
        tokens, chances, law = guesses
        if law is None:
            yield from ((tokens[path[-1]], chances[path[-1]]) for path in paths if path[-1] < len(tokens))
        elif paths:
            draws = at.tree.draws[at.node] = Draws(law, [tokens[0]], not self._replacement)
            while len(draws.tokens) < len(paths) and (weights := draws.remaining()).any():
                draws.tokens.append(at.request.sampler.dice.pick(weights))
            yield from ((token, float(law[token])) for token in draws.tokens)
