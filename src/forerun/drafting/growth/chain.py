"""Grows a single line of guesses, to a fixed length or until a rule stops it."""

import math
from collections.abc import Sequence

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, FixedPlan, Guesses, Source, roots
from forerun.errors import check_integer, check_number
from forerun.sampling.distributions import entropy
from forerun.tree import MOST_NODES, DraftTree, Drawn, Draws

# For the entropy of a source that has no logits, and only lists its guesses.
_ENTROPY_TOKENS = 32


class Chain(Drafter):
    """Each token comes from the first source that has a guess.

    The chain ends with a token whose probability is below `confidence`, or whose distribution has more than `entropy`
    nats (SVIP; Zhang et al., 2024). Both are the source's own, without the target's noise. It also ends where the
    estimated chance of some rejection passes `risk` (SpecDec++; Huang et al., 2024). That last token stays, since
    dropping a sampled one would bias a ratio rule.
    """

    learns = False

    def __init__(
        self, sources: list[Source], length: int, confidence: float = 0, entropy: float = math.inf, risk: float = 1
    ) -> None:
        self.parts = self._sources = sources
        self._length = check_integer("length", length, 1, MOST_NODES)
        self._confidence = check_number("confidence", confidence, 0, 1)
        self._entropy = check_number("entropy", entropy, 0, math.inf)
        self._risk = check_number("risk", risk, 0, 1)

    @property
    def drawn(self) -> Drawn:
        if any(source.reuses_draws for source in self._sources):
            # Anything that has learned from an untested draw could decide by it whether that draw is used.
            return "reused" if len(self._sources) == 1 and not self.learns else "selected"
        return "single" if any(source.samples for source in self._sources) else "ranked"

    def length_for(self, request: DraftRequest) -> int:
        return self._length

    def fixed_plan(self) -> FixedPlan | None:
        if len(self._sources) > 1 or self._confidence or self._entropy < math.inf or self._risk < 1:
            return None
        return FixedPlan(self._sources[0], [(0,) * depth for depth in range(1, self._length + 1)])

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        trees, count = roots(requests), 1 if self._entropy == math.inf else _ENTROPY_TOKENS
        limits = [min(self.length_for(request), request.depth_limit, request.node_limit) for request in requests]
        growing = list(range(len(requests)))
        while waiting := [index for index in growing if len(trees[index]) <= limits[index]]:
            growing = []
            for source in self._sources:
                queries = [DraftQuery(requests[index], trees[index].branches[-1]) for index in waiting]
                answers = dict(zip(waiting, source.guess(queries, count), strict=True))
                waiting = [index for index, guesses in answers.items() if not guesses.tokens]
                for query, (index, guesses) in zip(queries, answers.items(), strict=True):
                    if guesses.tokens:
                        _add_first_guess(trees[index], guesses, source)
                        if 1 - trees[index].acceptance[-1] <= self._risk and self._is_sure(source, query, guesses):
                            growing.append(index)
        return trees

    def _is_sure(self, source: Source, query: DraftQuery, guesses: Guesses) -> bool:
        if self._entropy == math.inf and (not self._confidence or query.request.sampler.greedy):
            return guesses.chances[0] >= self._confidence  # greedy decoding adds no noise, so this saves a softmax
        confidence = source.confidence(query, guesses)
        if confidence.first_guess < self._confidence:
            return False
        return self._entropy == math.inf or entropy(confidence.probs) <= self._entropy


def _add_first_guess(tree: DraftTree, guesses: Guesses, source: Source) -> None:
    tip = len(tree) - 1
    if guesses.law is not None:
        tree.draws[tip] = Draws(guesses.law, [guesses.tokens[0]])
    tree.add(tip, guesses.tokens[0], tree.acceptance[tip] * guesses.chances[0], source.name)
