"""Candidates from the target itself, for the verifier `target-first`, which defers the last token of a step."""

from collections.abc import Sequence

from forerun.drafting.base import Confidence, DraftQuery, Guesses, Source
from forerun.drafting.from_logits import sampled_guess
from forerun.drafting.wrapper import Wrapper
from forerun.verifying.target_first import deferred_probs


class Owed(Wrapper):
    """Samples the root's children from the deferred distribution, if there is one. `source` gives all other guesses."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.samples = True
        self.parts = (source,)
        self._source = source

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        deferred = [None if branch else deferred_probs(request.sampler) for request, branch in queries]
        other_queries = [query for query, probs in zip(queries, deferred, strict=True) if probs is None]
        other_answers = iter(self._source.guess(other_queries, count))
        answers = []
        for query, probs in zip(queries, deferred, strict=True):
            if probs is None:
                answers.append(next(other_answers))
            else:
                answers.append(sampled_guess(query.request.sampler.dice.pick(probs), probs))
        return answers

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        is_drawn = guesses.law is not None
        return super().confidence(query, guesses) if is_drawn else self._source.confidence(query, guesses)
