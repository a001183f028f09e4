"""Sources that look their guesses up."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses, Source
from forerun.drafting.owners import PerOwner
from forerun.sampling.constraint import Mask
from forerun.sampling.sampler import Sampler
from forerun.tree import Branch


class TableSource(Source):
    """Looks up a rough law for the next token. When sampling, it is then ranked with the target's noise."""

    tables: PerOwner[Any] | None = None
    """What it keeps from one request to the next. The engine sets its budget, and trims it after each step."""

    @abstractmethod
    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses: ...

    def guess(self, queries: Sequence[DraftQuery], count: int) -> list[Guesses]:
        answers = []
        for request, branch in queries:
            tokens, chances, _ = self.look_up(request, branch)
            if tokens and (constraint := request.sampler.constraint):
                tokens, chances, _ = _within(constraint.allowed(branch), tokens, chances)
            if tokens and not request.sampler.greedy:
                tokens, chances, _ = _with_noise(request.sampler, branch, tokens, chances)
            answers.append(Guesses(tokens[:count], chances[:count]))
        return answers

    def confidence(self, query: DraftQuery, guesses: Guesses) -> Confidence:
        listed = self.look_up(*query)
        if constraint := query.request.sampler.constraint:
            listed = _within(constraint.allowed(query.branch), listed.tokens, listed.chances)
        first_guess = listed.chances[list(listed.tokens).index(guesses.tokens[0])]
        return super().confidence(query, listed)._replace(first_guess=first_guess)


def ending(request: DraftRequest, branch: Branch, size: int) -> Branch:
    return (*request.tokens[-size:], *branch)[-size:]


def ranked(weights: dict[int, float], total: float) -> Guesses:
    tokens = sorted(weights, key=weights.__getitem__, reverse=True)
    return Guesses(tokens, [weights[token] / total for token in tokens])


def _within(allowed: Mask, tokens: Sequence[int], chances: Sequence[float]) -> Guesses:
    weights = {token: chance for token, chance in zip(tokens, chances, strict=True) if allowed[token]}
    return ranked(weights, max(1e-3, 1 - sum(chances)) + sum(weights.values()))


def _with_noise(sampler: Sampler, branch: Branch, tokens: Sequence[int], chances: Sequence[float]) -> Guesses:
    scale = min(sampler.options.temperature, 2)
    noises = sampler.noise(tokens, branch)
    weights = {t: chance * math.exp(scale * g) for t, chance, g in zip(tokens, chances, noises, strict=True)}
    # The tokens that the table lacks count as one, with the mean of Gumbel noise.
    unlisted = max(1e-3, 1 - sum(chances)) * math.exp(scale * 0.577)
    return ranked(weights, sum(weights.values()) + unlisted)
