"""Repetition, presence and frequency penalties along a branch of a draft tree."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.sampling.options import Sampling
from forerun.tree import Branch, Floats

Ints = NDArray[np.intp]


class _Tally(NamedTuple):
    """The output's distinct tokens. It is replaced whole, so that an interrupt cannot leave it half updated."""

    length: int  # of the text that has been counted
    tokens: Ints
    counts: Ints
    places: dict[int, int]  # of each token in those two

    def with_more(self, more: Sequence[int]) -> tuple[Ints, Ints]:
        """The tokens and counts if `more` followed."""
        counts = self.counts.copy()
        unseen: Counter[int] = Counter()
        for token in more:
            if token in self.places:
                counts[self.places[token]] += 1
            else:
                unseen[token] += 1
        if not unseen:
            return self.tokens, counts
        return np.concatenate([self.tokens, list(unseen)]), np.concatenate([counts, list(unseen.values())])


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
        self._tally = _Tally(len(tokens), np.empty(0, np.intp), np.empty(0, np.intp), {})

    def apply(self, logits: Floats, branch: Branch) -> None:
        """Changes the logits in place."""
        options = self._options
        if self._tally.length < len(self._tokens):
            self._catch_up()
        generated, counts = self._tally.with_more(branch)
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

    def _catch_up(self) -> None:
        old = self._tally
        tokens, counts = old.with_more(self._tokens[old.length :])
        new_places = {int(tokens[place]): place for place in range(len(old.tokens), len(tokens))}
        places = old.places | new_places if new_places else old.places
        self._tally = _Tally(len(self._tokens), tokens, counts, places)
