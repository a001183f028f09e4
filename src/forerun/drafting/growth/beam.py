"""Stochastic beam search (Kool et al., 2019), as Recursive Speculative Decoding grows its trees (Jeon et al., 2024)."""

from collections.abc import Sequence

import numpy as np

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, Guesses, Source, roots
from forerun.errors import check_integer
from forerun.tree import DraftTree, Drawn, Draws

_LEAST_WEIGHT = 1e-12  # so that rounding cannot make the weight of the other texts zero or negative


class Beam(Drafter):
    """Each layer is `width` texts drawn without replacement. When the source does not sample, it is the likeliest."""

    def __init__(self, source: Source, width: int, depth: int) -> None:
        self.parts = (source,)
        self._source = source
        self._width = check_integer("width", width, 1, 16)
        self._depth = check_integer("depth", depth, 1, 16)

    @property
    def drawn(self) -> Drawn:
        if self._source.reuses_draws:
            return "selected"
        return "distinct" if self._source.samples else "ranked"

    def keep_to_chains(self) -> None:
        self._width = 1

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        trees = roots(requests)
        beams = [[0] for _ in requests]  # the nodes of each tree's newest layer
        for depth in range(self._depth):
            beams = [beam if depth < request.depth_limit else [] for request, beam in zip(requests, beams, strict=True)]
            work = list(zip(requests, trees, beams, strict=True))
            queries = [DraftQuery(request, tree.branches[node]) for request, tree, beam in work for node in beam]
            answers = iter(self._source.guess(queries, self._width))
            beams = [self._grow(request, tree, {node: next(answers) for node in beam}) for request, tree, beam in work]
        return trees

    def _grow(self, request: DraftRequest, tree: DraftTree, beam: dict[int, Guesses]) -> list[int]:
        """Adds the next layer to the tree, and returns its nodes."""
        first = len(tree)
        count = min(self._width, request.node_limit + 1 - len(tree))
        if any(guesses.law is not None for guesses in beam.values()):
            self._add_sampled(request, tree, beam, count)
        else:
            self._add_likeliest(tree, beam, count)
        return list(range(first, len(tree)))

    def _add_likeliest(self, tree: DraftTree, beam: dict[int, Guesses], count: int) -> None:
        offers = [
            (tree.acceptance[node] * chance, node, token)
            for node, guesses in beam.items()
            for token, chance in zip(guesses.tokens, guesses.chances, strict=True)
        ]
        for chance, node, token in sorted(offers, reverse=True)[:count]:
            tree.add(node, token, chance, self._source.name)

    def _add_sampled(self, request: DraftRequest, tree: DraftTree, beam: dict[int, Guesses], count: int) -> None:
        """Draws the texts one after another, which has the same distribution as ranking by truncated Gumbel noise.

        The next continues a node that already has a child, or else some other text. In that case it must be the
        beam's next node, since the beam was drawn in the same way.
        """
        rng = request.sampler.dice
        waiting = [(node, guesses.tokens[0], guesses.law) for node, guesses in beam.items() if guesses.law is not None]
        opened: list[int] = []  # the nodes that have a child
        for _ in range(count):
            weights = [tree.acceptance[node] * tree.draws[node].remaining().sum() for node in opened]
            other_texts = max(_LEAST_WEIGHT, 1 - sum(tree.acceptance[node] for node in opened))
            weights.append(other_texts if waiting else 0)
            if not any(weights):
                return
            chosen = rng.pick(np.array(weights))
            if chosen < len(opened):
                node = opened[chosen]
                token = rng.pick(tree.draws[node].remaining())
            else:
                node, token, draft_probs = waiting.pop(0)
                tree.draws[node] = Draws(draft_probs, [], distinct=True)
                opened.append(node)
            tree.draws[node].tokens.append(token)
            tree.add(node, token, tree.acceptance[node] * float(tree.draws[node].law[token]), self._source.name)
