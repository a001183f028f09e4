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
_DISCO_GUESSES = 10  # the paper's head reads this many probabilities
_LEAST_REST = 1e-6  # keeps a division finite when the source was certain of its first guess
_LEAST_CHANCE = 1e-4  # keeps log-odds finite


class Estimated(Wrapper):
    """The first guess gets the head's chance, and the others share the rest as they did before."""

    def __init__(self, head: DecisionHead, source: Source, kind: str = "") -> None:
        super().__init__(source)
        self.name = "estimated"
        self.parts = (source,)
        self._source = source
        self._head = head.expect(kind) if kind else head.expect(*KINDS)
        if source.samples:
            raise ForerunError("a head estimates ranked guesses: leave sample out")
        if head.kind == "specdec++":
            source.keep_states()

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        answers, features = describe_guesses(self._head.kind, self._source, queries, count)
        if features:
            estimates = sigmoid(self._head(np.array(list(features.values()))))
            for index, estimate in zip(features, estimates, strict=True):
                answers[index] = _with_first_chance(answers[index], float(estimate))
        return [Guesses(tokens[:count], chances[:count]) for tokens, chances, _ in answers]

    def backlog(self, request: DraftRequest) -> int | None:
        return self._source.backlog(request)


def _with_first_chance(guesses: Guesses, first: float) -> Guesses:
    """No other chance is scaled past the first, so the order stays."""
    scale = (1 - first) / max(_LEAST_REST, 1 - guesses.chances[0])
    others = [min(first, scale * chance) for chance in guesses.chances[1:]]
    return Guesses(guesses.tokens, [first, *others])


def describe_guesses(
    kind: str, source: Source, queries: Sequence[DraftQuery], count: int
) -> tuple[list[Guesses], dict[int, Floats]]:
    """The source's guesses, and the features that a head reads of each first guess, by the index of its query."""
    answers = source.guess(queries, max(count, _DISCO_GUESSES))
    answered = {index: guesses for index, guesses in enumerate(answers) if guesses.tokens}
    if kind == "disco":
        return answers, {index: _disco_features(queries[index], guesses) for index, guesses in answered.items()}
    return answers, _specdec_features(source, queries, answered)


def _disco_features(query: DraftQuery, guesses: Guesses) -> Floats:
    """DISCO (Mamou et al., 2024) reads the ten best chances, the entropy and the depth."""
    chances = list(guesses.chances[:_DISCO_GUESSES])
    chances += [0] * (_DISCO_GUESSES - len(chances))
    unlisted = 1 - sum(chances)
    return np.array([*chances, entropy(np.array([*chances, unlisted])), len(query.branch)], np.float32)


def _specdec_features(source: Source, queries: Sequence[DraftQuery], answered: dict[int, Guesses]) -> dict[int, Floats]:
    """SpecDec++ (Huang et al., 2024) reads the state that the guess leads to, which the next guess needs anyway.

    Here it reads the guess's log-odds too.
    """
    further = {
        index: DraftQuery(queries[index].request, (*queries[index].branch, guesses.tokens[0]))
        for index, guesses in answered.items()
    }
    source.prepare(list(further.values()))
    features = {}
    for index, query in further.items():
        state = source.state_at(query)
        if state is not None:
            chance = min(max(answered[index].chances[0], _LEAST_CHANCE), 1 - _LEAST_CHANCE)
            features[index] = np.append(state, np.float32(np.log(chance / (1 - chance))))
    return features
