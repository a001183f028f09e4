"""Candidates from the target itself, for the verifier that puts off a step's last token."""

from collections.abc import Sequence

from forerun.drafting.base import Confidence, DraftQuery, Guesses, Source
from forerun.drafting.wrapper import Wrapper


class Owed(Wrapper):
    """Draws the root's children from the law that is owed, if one is. `source` gives every other guess."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.parts, self._source, self.samples = (source,), source, True

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        laws = [None if branch else request.sampler.owed.get(len(request.tokens)) for request, branch in queries]
        others = iter(
            self._source.guess([query for query, law in zip(queries, laws, strict=True) if law is None], count)
        )
        answers = []
        for query, law in zip(queries, laws, strict=True):
            if law is None:
                answers.append(next(others))
            else:
                token = query.request.sampler.dice.pick(law)
                answers.append(Guesses([token], [float(law[token])], law))
        return answers

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        is_drawn = guesses.law is not None
        return super().confidence(query, guesses) if is_drawn else self._source.confidence(query, guesses)
