"""Candidates from the target itself, for the verifier that puts off a step's last token."""

from collections.abc import Sequence

from forerun.drafting.base import Ask, Confidence, Guesses, Source
from forerun.drafting.wrapper import Wrapper


class Owed(Wrapper):
    """Draws the root's children from the law that is owed, if one is. `source` gives every other guess."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.parts, self._source, self.samples = (source,), source, True

    def guess(self, asks: Sequence[Ask], count: int) -> list[Guesses]:
        laws = [None if branch else subject.sampler.owed.get(len(subject.tokens)) for subject, branch in asks]
        others = iter(self._source.guess([ask for ask, law in zip(asks, laws, strict=True) if law is None], count))
        answers = []
        for ask, law in zip(asks, laws, strict=True):
            if law is None:
                answers.append(next(others))
            else:
                token = ask.subject.sampler.dice.pick(law)
                answers.append(Guesses([token], [float(law[token])], law))
        return answers

    def confidence(self, ask: Ask, guesses: Guesses) -> Confidence:
        is_drawn = guesses.law is not None
        return super().confidence(ask, guesses) if is_drawn else self._source.confidence(ask, guesses)
