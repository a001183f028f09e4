"""Jacobi iteration: the logits that a pass gave after its first wrong guess are the next pass's draft."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses, Source, Step
from forerun.drafting.from_logits import confidence_from, guesses_from
from forerun.drafting.tables import ending
from forerun.errors import ForerunError, check_choice
from forerun.tree import Draws, Floats
from forerun.verifying.rejection import reject_in_turn


class _Stale(NamedTuple):
    logits: Floats
    draws: Draws | None  # of the guess that stood in this position


class Jacobi(Source):
    """`coupling` is how one step's guess at a position is tied to the last step's.

    "none" draws it afresh (SJD; Teng et al., 2024). "maximal" keeps it as often as its new law allows (MC-SJD; So et
    al., 2025). "noise" ranks with the target's noise, and so needs no ratio rule.
    """

    name = "jacobi"

    def __init__(self, coupling: str = "noise") -> None:
        check_choice("coupling", coupling, ("none", "maximal", "noise"))
        self.samples, self.reuses_draws = coupling != "noise", coupling == "maximal"
        self._stale: dict[DraftRequest, dict[int, _Stale]] = {}

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        return [self._guess(query, count) for query in queries]

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        stale = self._stale_at(query)
        return super().confidence(query, guesses) if stale is None else confidence_from(stale.logits, query, guesses)

    def observe(self, step: Step) -> None:
        for request, tree, logits, length, *_ in step.outcomes:
            line = [0]
            while children := tree.children(line[-1]):
                line.append(children[0])
            stale = {at: _Stale(logits[node], tree.draws.get(node)) for at, node in enumerate(line, length)}
            self._stale[request] = {at: each for at, each in stale.items() if at >= len(request.tokens)}

    def finish(self, request: DraftRequest) -> None:
        self._stale.pop(request, None)

    def _stale_at(self, query: DraftQuery) -> _Stale | None:
        return self._stale.get(query.request, {}).get(query.request.sampler.position(query.branch))

    def _guess(self, query: DraftQuery, count: int) -> Guesses:
        (request, branch), sampler = query, query.request.sampler
        if (stale := self._stale_at(query)) is None:
            return Guesses(ending(request, branch, 1), [0.02])  # a new position starts as a copy of its neighbour
        if not (self.reuses_draws and stale.draws):
            return guesses_from(stale.logits, query, count, self.samples)
        try:
            law = sampler.law(stale.logits, branch)
        except ForerunError:  # no token is left to it
            return Guesses()
        token = reject_in_turn(law, stale.draws, sampler.dice)
        return Guesses([token], [float(law[token])], law)
