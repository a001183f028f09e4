"""Jacobi iteration: the logits that a pass gave after its first wrong guess are the next pass's draft."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses, Source, Step
from forerun.drafting.from_logits import confidence_from, guesses_from, sampled_guess
from forerun.drafting.tables import ending
from forerun.errors import ForerunError, check_choice
from forerun.tree import Draws, Floats
from forerun.verifying.rejection import reject_in_turn

_FILLER_CHANCE = 0.02  # a filler is there to get logits for its position, and is seldom right


class _Stale(NamedTuple):
    """What the last pass left at a position that was not accepted."""

    logits: Floats
    draws: Draws | None  # of the guess that stood in this position


class Jacobi(Source):
    """`coupling` is how one step's guess at a position is tied to the last step's.

    "none" draws it afresh (SJD; Teng et al., 2024). "maximal" keeps it as often as its new distribution allows
    (MC-SJD; So et al., 2025). "noise" ranks with the target's noise, and so needs no ratio rule.
    """

    name = "jacobi"

    def __init__(self, coupling: str = "noise") -> None:
        check_choice("coupling", coupling, ("none", "maximal", "noise"))
        self.samples = coupling != "noise"
        self.reuses_draws = coupling == "maximal"
        self._stale: dict[DraftRequest, dict[int, _Stale]] = {}

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        return [self._guess(query, count) for query in queries]

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        stale = self._stale_at(query)
        return super().confidence(query, guesses) if stale is None else confidence_from(stale.logits, query, guesses)

    def observe(self, step: Step) -> None:
        for request, tree, logits, length in step.outcomes:
            chain = [0]
            while children := tree.children(chain[-1]):
                chain.append(children[0])
            self._stale[request] = {
                position: _Stale(logits[node], tree.draws.get(node))
                for position, node in enumerate(chain, length)
                if position >= len(request.tokens)
            }

    def finish(self, request: DraftRequest) -> None:
        self._stale.pop(request, None)

    def _stale_at(self, query: DraftQuery) -> _Stale | None:
        return self._stale.get(query.request, {}).get(query.request.sampler.position(query.branch))

    def _guess(self, query: DraftQuery, count: int) -> Guesses:
        request, branch = query
        stale = self._stale_at(query)
        if stale is None:  # a new position is filled with a copy of its neighbour
            return Guesses(ending(request, branch, 1), [_FILLER_CHANCE])
        if not (self.reuses_draws and stale.draws):
            return guesses_from(stale.logits, query, count, self.samples)
        try:
            draft_probs = request.sampler.law(stale.logits, branch)
        except ForerunError:  # the options allow no token
            return Guesses()
        # Rejection sampling of the old guess against the new distribution is the maximal coupling of the two.
        token = reject_in_turn(draft_probs, stale.draws, request.sampler.dice)
        return sampled_guess(token, draft_probs)
