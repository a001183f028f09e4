"""Jacobi iteration: the logits that a pass gave after its first wrong guess are the next pass's draft."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.drafting.base import Ask, Confidence, Guesses, Source, Step, Subject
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
        self._stale: dict[Subject, dict[int, _Stale]] = {}

    def guess(self, asks: Sequence[Ask], count: int) -> list[Guesses]:
        return [self._guess(ask, count) for ask in asks]

    def confidence(self, ask: Ask, guesses: Guesses) -> Confidence:
        stale = self._stale_at(ask)
        return super().confidence(ask, guesses) if stale is None else confidence_from(stale.logits, ask, guesses)

    def observe(self, step: Step) -> None:
        for subject, tree, logits, length, *_ in step.outcomes:
            line = [0]
            while children := tree.children(line[-1]):
                line.append(children[0])
            stale = {at: _Stale(logits[node], tree.draws.get(node)) for at, node in enumerate(line, length)}
            self._stale[subject] = {at: each for at, each in stale.items() if at >= len(subject.tokens)}

    def finish(self, subject: Subject) -> None:
        self._stale.pop(subject, None)

    def _stale_at(self, ask: Ask) -> _Stale | None:
        return self._stale.get(ask.subject, {}).get(ask.subject.sampler.position(ask.branch))

    def _guess(self, ask: Ask, count: int) -> Guesses:
        (subject, branch), sampler = ask, ask.subject.sampler
        if (stale := self._stale_at(ask)) is None:
            return Guesses(ending(subject, branch, 1), [0.02])  # a new position starts as a copy of its neighbour
        if not (self.reuses_draws and stale.draws):
            return guesses_from(stale.logits, ask, count, self.samples)
        try:
            law = sampler.law(stale.logits, branch)
        except ForerunError:  # no token is left to it
            return Guesses()
        token = reject_in_turn(law, stale.draws, sampler.dice)
        return Guesses([token], [float(law[token])], law)
