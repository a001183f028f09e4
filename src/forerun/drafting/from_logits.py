"""Turns a draft model's logits into guesses, for all the sources that run a model."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from forerun import _core
from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses
from forerun.errors import ForerunError, check_integer
from forerun.models.tokenizer import Tokenizer
from forerun.tree import Floats, Probs


def guesses_from(logits: Floats, query: DraftQuery, count: int, sample: bool) -> Guesses:
    """Ranks tokens under the request's options and keyed noise, so as to pick what the target will.

    With `sample` it draws one token instead, unless decoding is greedy.
    """
    sampler = query.request.sampler
    if not sample or sampler.greedy:
        tokens, chances = _core.likeliest(sampler.scores(logits, query.branch), count)
        return Guesses(tokens, chances)
    try:
        draft_probs = sampler.law(logits, query.branch)
    except ForerunError:  # the options allow no token that this source has
        return Guesses()
    return sampled_guess(sampler.dice.pick(draft_probs), draft_probs)


def sampled_guess(token: int, draft_probs: Probs) -> Guesses:
    return Guesses([token], [float(draft_probs[token])], draft_probs)


def confidence_from(logits: Floats, query: DraftQuery, guesses: Guesses) -> Confidence:
    """The distribution under the request's options, at temperature 1 if decoding is greedy."""
    try:
        probs = query.request.sampler.law(logits, query.branch, soft=True)
    except ForerunError:  # the options allow no token that this source has
        return Confidence(0, 0, np.zeros(1))
    return Confidence(float(probs[guesses.tokens[0]]), float(probs.max()), probs)


class Shortlists:
    """Trims a drafter's vocabulary, as FR-Spec does, since its output head is much of its cost.

    A request's shortlist is a mask of the `vocabulary` most frequent tokens, the added tokens and those in its text.
    """

    def __init__(self, tokenizer: Tokenizer, size: int, vocabulary: int) -> None:
        self.frequent = tokenizer.frequent(size, check_integer("vocabulary", vocabulary, 1))
        self._lists: dict[DraftRequest, tuple[NDArray[np.bool_], int]] = {}  # with the length of text covered

    def of(self, request: DraftRequest) -> NDArray[np.bool_]:
        wanted, length = self._lists.get(request) or (self.frequent.copy(), 0)
        if length < len(request.tokens):
            wanted[[token for token in request.tokens[length:] if token < len(wanted)]] = True
            self._lists[request] = wanted, len(request.tokens)
        return wanted

    def for_pass(self, requests: Iterable[DraftRequest]) -> NDArray[np.bool_]:
        """The union of the requests' shortlists."""
        lists = list(map(self.of, requests))
        return lists[0] if len(lists) == 1 else np.any(lists, axis=0)

    def only(self, request: DraftRequest, logits: Floats) -> Floats:
        """Masks the tokens that other requests brought to the pass, so that a seed gives one text in any batch."""
        return np.where(self.of(request), logits, -np.inf)

    def finish(self, request: DraftRequest) -> None:
        self._lists.pop(request, None)
