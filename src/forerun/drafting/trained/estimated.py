"""Puts a learned estimate in place of a drafter's own confidence."""

from collections.abc import Sequence

import numpy as np

from forerun.drafting.base import DraftQuery, DraftRequest, Guesses, Source
from forerun.drafting.wrapper import Wrapper
from forerun.errors import ForerunError
from forerun.models.drafters.decision import DecisionHead, sigmoid
from forerun.sampling.distributions import entropy
from forerun.tree import Floats

KINDS = ("specdec++", "disco")
_DISCO_GUESSES = 10


class Estimated(Wrapper):
    """The first guess gets the head's chance, and the others share the rest as they did before."""

    def __init__(self, head: DecisionHead, source: Source, kind: str = "") -> None:
        super().__init__(source)
        self.name = "estimated"
        self._head, self._source, self.parts = head.expect(*([kind] if kind else KINDS)), source, (source,)
        if source.samples:
            raise ForerunError("a head estimates ranked guesses: leave sample out")
        if head.kind == "specdec++":
            source.keep_states()

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        answers, features = describe_guesses(self._head.kind, self._source, queries, count)
        if features:
            for place, chance in zip(features, sigmoid(self._head(np.array(list(features.values())))), strict=True):
                tokens, (first, *others), _ = answers[place]
                rest = (1 - float(chance)) / max(1e-6, 1 - first)
                answers[place] = Guesses(tokens, [float(chance), *(min(float(chance), rest * own) for own in others)])
        return [Guesses(tokens[:count], chances[:count]) for tokens, chances, _ in answers]

    def backlog(self, request: DraftRequest) -> int | None:
        return self._source.backlog(request)


def describe_guesses(
    kind: str, source: Source, queries: Sequence[DraftQuery], count: int
) -> tuple[list[Guesses], dict[int, Floats]]:
    """The source's guesses, and what a head reads of each first guess, by the place of its ask.

    DISCO (Mamou et al., 2024) reads the ten best chances, the entropy and the depth. SpecDec++ (Huang et al., 2024)
    reads the state that the guess leads to, which the next guess needs anyway, and here the guess's own odds too.
    """
    answers = source.guess(queries, max(count, _DISCO_GUESSES))
    found = {place: guesses for place, guesses in enumerate(answers) if guesses.tokens}
    if kind == "disco":
        rows = ([*own.chances, *[0] * _DISCO_GUESSES][:_DISCO_GUESSES] for own in found.values())
        return answers, {
            place: np.array([*row, entropy(np.array([*row, 1 - sum(row)])), len(queries[place].branch)], np.float32)
            for place, row in zip(found, rows, strict=True)
        }
    further = {
        place: DraftQuery(queries[place].request, (*queries[place].branch, own.tokens[0]))
        for place, own in found.items()
    }
    source.prepare(list(further.values()))
    features = {}
    for place, query in further.items():
        if (state := source.state_at(query)) is not None:
            chance = min(max(found[place].chances[0], 1e-4), 1 - 1e-4)
            features[place] = np.append(state, np.float32(np.log(chance / (1 - chance))))
    return answers, features
