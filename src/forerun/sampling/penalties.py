"""Repetition, presence and frequency penalties along a branch of a draft tree."""

from collections import Counter
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from forerun.sampling.options import Sampling
from forerun.tree import Branch, Floats

Ints = NDArray[np.intp]


class Penalties:
    """Its time and memory grow with the distinct tokens of the text, and not with the vocabulary."""

    def __init__(self, options: Sampling, tokens: list[int], window: int | None = None) -> None:
        """`tokens` holds the prompt now, and its owner appends the output to it.

        With a `window`, the repetition penalty looks at only so many of the last tokens.
        """
        self.window = window
        self._options = options
        self._tokens = tokens
        self._prompt_length = len(tokens)
        # The length of the text that has been counted, its output's distinct tokens, and their counts.
        # They are replaced together, so that an interrupt cannot leave them at odds.
        self._counted: tuple[int, Ints, Ints] = len(tokens), np.empty(0, np.intp), np.empty(0, np.intp)

    def apply(self, logits: Floats, branch: Branch) -> None:
        options = self._options
        generated, counts = self._counts(branch)
        if options.repetition_penalty != 1:
            if self.window:
                seen = np.array([*self._tokens[-self.window :], *branch][-self.window :])
            else:
                seen = np.concatenate([self._prompt, generated])
            before = logits[seen]
            logits[seen] = np.where(
                before > 0, before / options.repetition_penalty, before * options.repetition_penalty
            )
        if options.frequency_penalty or options.presence_penalty:
            logits[generated] -= (counts * options.frequency_penalty + options.presence_penalty).astype(np.float32)

    @cached_property
    def _prompt(self) -> Ints:
        return np.unique(self._tokens[: self._prompt_length])

    def _counts(self, branch: Branch) -> tuple[Ints, Ints]:
        length, tokens, counts = self._counted
        if length < len(self._tokens):
            tokens, counts = _with_more(tokens, counts, self._tokens[length:])
            self._counted = len(self._tokens), tokens, counts
        return _with_more(tokens, counts, branch) if branch else (tokens, counts)


def _with_more(tokens: Ints, counts: Ints, more: list[int] | Branch) -> tuple[Ints, Ints]:
    """New arrays, in which `more` is counted too."""
    counts = counts.copy()
    unseen = Counter[int]()
    for token in more:
        places = np.flatnonzero(tokens == token)
        if len(places):
            counts[places[0]] += 1
        else:
            unseen[token] += 1
    if not unseen:
        return tokens, counts
    return np.concatenate([tokens, list(unseen)]), np.concatenate([counts, list(unseen.values())])
