"""What the sources that run a model have in common."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from forerun import _core
from forerun.drafting.base import Confidence, DraftQuery, DraftRequest, Guesses
from forerun.errors import ForerunError, check_integer
from forerun.models.tokenizer import Tokenizer
from forerun.tree import Floats


def guesses_from(logits: Floats, query: DraftQuery, count: int, sample: bool) -> Guesses:
    """Ranks tokens under the request's own options and noise, so as to pick what the target will. Or draws one."""
    sampler, branch = query.request.sampler, query.branch
    if not sample or sampler.greedy:
        return Guesses(*_core.likeliest(sampler.scores(logits, branch), count))
    try:
        law = sampler.law(logits, branch)
    except ForerunError:  # no token is left to it
        return Guesses()
    token = sampler.dice.pick(law)
    return Guesses([token], [float(law[token])], law)


def confidence_from(logits: Floats, query: DraftQuery, guesses: Guesses) -> Confidence:
    """Under the request's options. When decoding is greedy, it is the distribution at temperature 1."""
    try:
        probs = query.request.sampler.law(logits, query.branch, soft=True)
    except ForerunError:  # no token is left to it
        return Confidence(0, 0, np.zeros(1))
    return Confidence(float(probs[guesses.tokens[0]]), float(probs.max()), probs)


class Shortlists:
    """The tokens whose logits are computed: the `vocabulary` most frequent, added tokens and those in the text."""

    def __init__(self, tokenizer: Tokenizer, size: int, vocabulary: int) -> None:
        self.frequent = tokenizer.frequent(size, check_integer("vocabulary", vocabulary, 1))
        self._lists: dict[DraftRequest, tuple[NDArray[np.bool_], int]] = {}

    def of(self, request: DraftRequest) -> NDArray[np.bool_]:
        wanted, length = self._lists.get(request) or (self.frequent.copy(), 0)
        if length < len(request.tokens):
            wanted[[token for token in request.tokens[length:] if token < len(wanted)]] = True
            self._lists[request] = wanted, len(request.tokens)
        return wanted

    def for_pass(self, requests: Iterable[DraftRequest]) -> NDArray[np.bool_]:
        lists = list(map(self.of, requests))
        return lists[0] if len(lists) == 1 else np.any(lists, axis=0)

    def only(self, request: DraftRequest, logits: Floats) -> Floats:
        """Without the tokens that other requests brought to the pass, a seed gives one text in any batch."""
        return np.where(self.of(request), logits, -np.inf)

    def finish(self, request: DraftRequest) -> None:
        self._lists.pop(request, None)
