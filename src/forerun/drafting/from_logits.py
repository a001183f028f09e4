"""What the sources that run a model have in common."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from forerun import _core
from forerun.drafting.base import Ask, Confidence, Guesses, Subject
from forerun.errors import ForerunError, check_integer
from forerun.models.tokenizer import Tokenizer
from forerun.tree import Floats


def guesses_from(logits: Floats, ask: Ask, count: int, sample: bool) -> Guesses:
    """Ranks tokens under the request's own options and noise, so as to pick what the target will. Or draws one."""
    sampler, branch = ask.subject.sampler, ask.branch
    if not sample or sampler.greedy:
        return Guesses(*_core.likeliest(sampler.scores(logits, branch), count))
    try:
        law = sampler.law(logits, branch)
    except ForerunError:  # no token is left to it
        return Guesses()
    token = sampler.dice.pick(law)
    return Guesses([token], [float(law[token])], law)


def confidence_from(logits: Floats, ask: Ask, guesses: Guesses) -> Confidence:
    """Under the request's options. When decoding is greedy, it is the distribution at temperature 1."""
    try:
        probs = ask.subject.sampler.law(logits, ask.branch, soft=True)
    except ForerunError:  # no token is left to it
        return Confidence(0, 0, np.zeros(1))
    return Confidence(float(probs[guesses.tokens[0]]), float(probs.max()), probs)


class Shortlists:
    """The tokens whose logits are computed: the `vocabulary` most frequent, added tokens and those in the text."""

    def __init__(self, tokenizer: Tokenizer, size: int, vocabulary: int) -> None:
        self.frequent = tokenizer.frequent(size, check_integer("vocabulary", vocabulary, 1))
        self._lists: dict[Subject, tuple[NDArray[np.bool_], int]] = {}

    def of(self, subject: Subject) -> NDArray[np.bool_]:
        wanted, length = self._lists.get(subject) or (self.frequent.copy(), 0)
        if length < len(subject.tokens):
            wanted[[token for token in subject.tokens[length:] if token < len(wanted)]] = True
            self._lists[subject] = wanted, len(subject.tokens)
        return wanted

    def for_pass(self, subjects: Iterable[Subject]) -> NDArray[np.bool_]:
        lists = list(map(self.of, subjects))
        return lists[0] if len(lists) == 1 else np.any(lists, axis=0)

    def only(self, subject: Subject, logits: Floats) -> Floats:
        """Without the tokens that other requests brought to the pass, a seed gives one text in any batch."""
        return np.where(self.of(subject), logits, -np.inf)

    def finish(self, subject: Subject) -> None:
        self._lists.pop(subject, None)
