"""Grows a single line of guesses, to a fixed length or until a rule stops it."""

import math
from collections.abc import Sequence

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, FixedPlan, Guesses, Source, roots
from forerun.errors import check_integer, check_number
from forerun.sampling.distributions import entropy
from forerun.tree import MOST_NODES, DraftTree, Drawn, Draws

# A source without logits only lists its guesses, so its entropy is estimated from this many.
_ENTROPY_TOKENS = 32


class Chain(Drafter):
    """Each token comes from the first source that has a guess.

    The chain ends with a token whose probability is below `confidence`, or whose distribution has more than `entropy`
    nats (SVIP; Zhang et al., 2024). Both are the source's own, without the target's noise. It also ends where the
    estimated chance of some rejection passes `risk` (SpecDec++; Huang et al., 2024). That last token stays, since
    dropping a sampled one would bias a ratio rule.
    """

    learns = False
    """Set by a subclass whose lengths depend on how earlier steps went."""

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
        """The most tokens to draft for this request in this step."""
        return self._length

    def fixed_plan(self) -> FixedPlan | None:
        if len(self._sources) > 1 or self._confidence or self._entropy < math.inf or self._risk < 1:
            return None
        return FixedPlan(self._sources[0], [(0,) * depth for depth in range(1, self._length + 1)])

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        trees = roots(requests)
        limits = [min(self.length_for(request), request.depth_limit, request.node_limit) for request in requests]
        growing = [index for index, limit in enumerate(limits) if limit > 0]
        while growing:
            going_on = self._add_a_token(requests, trees, growing)
            growing = [index for index in going_on if len(trees[index]) <= limits[index]]
        return trees

    def _add_a_token(self, requests: Sequence[DraftRequest], trees: list[DraftTree], waiting: list[int]) -> list[int]:
        """Lengthens the chains at these indexes by one token, and returns the indexes of those that may go on."""
        count = 1 if self._entropy == math.inf else _ENTROPY_TOKENS
        going_on = []
        for source in self._sources:
            queries = [DraftQuery(requests[index], trees[index].branches[-1]) for index in waiting]
            unanswered = []
            for index, query, guesses in zip(waiting, queries, source.guess(queries, count), strict=True):
                if not guesses.tokens:
                    unanswered.append(index)
                    continue
                _add_first_guess(trees[index], guesses, source)
                rejection_risk = 1 - trees[index].acceptance[-1]
                if rejection_risk <= self._risk and self._is_sure(source, query, guesses):
                    going_on.append(index)
            waiting = unanswered
        return going_on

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
