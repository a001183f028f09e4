"""Examples laid end to end."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forerun.training.examples import Example

_ROWS_PER_ROOT = 4


class Span(NamedTuple):
    """One example's part of a batch."""

    rows: slice
    roots: slice


class Batch:
    """It has a row for each position. A root is a row whose token the target chose, and whose law is known."""

    def __init__(self, examples: Sequence[Example], device: torch.device, stride: int = 1, phase: int = 0) -> None:
        """Takes every `stride`th root."""

        def joined(parts: Sequence[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(parts)).to(device)

        lengths = [len(example.states) for example in examples]
        ends = list(accumulate(lengths))
        roots = [
            np.arange(end - e.roots + phase % min(stride, e.roots), end, stride)
            for e, end in zip(examples, ends, strict=True)
        ]
        counts = list(accumulate(map(len, roots), initial=0))
        self.spans = [
            Span(slice(end - length, end), slice(*counts[place : place + 2]))
            for place, (length, end) in enumerate(zip(lengths, ends, strict=True))
        ]
        self.tokens = joined([example.tokens[:-1] for example in examples]).long()
        self.next_tokens = joined([example.tokens[1:] for example in examples]).long()
        self.positions = joined([np.arange(length) for length in lengths])
        self.states = joined([example.states.view(np.int16) for example in examples]).view(torch.bfloat16).float()
        self.roots = joined(roots)
        self._lasts = joined([np.full(len(own), end - 1) for own, end in zip(roots, ends, strict=True)])
        unlabelled = [((len(example.states) - len(example.top_tokens), 0), (0, 0)) for example in examples]
        pairs = list(zip(examples, unlabelled, strict=True))
        self.top_tokens = joined([np.pad(example.top_tokens, pad) for example, pad in pairs]).long()
        self.top_probs = joined([np.pad(example.top_probs, pad) for example, pad in pairs])

    def rows_at(self, depth: int) -> tuple[Tensor, Tensor]:
        """The row this far on from each root, and whether its answer goes that far."""
        rows = self.roots + depth
        return rows.minimum(self._lasts), rows <= self._lasts


class BatchSampler:
    """Deals batches, shuffling again for each pass through the examples."""

    def __init__(self, examples: Sequence[Example], seed: Sequence[int], taken: int = 0) -> None:
        self._examples, self._seed, self.taken = examples, seed, taken
        self._order: tuple[int, Sequence[int]] = -1, ()

    def next_batch(self, roots: int, at_least: int = 1) -> list[Example]:
        """Long prompts with short answers make a smaller batch, since every row takes memory."""
        hand, rows = list[Example](), _ROWS_PER_ROOT * roots
        while len(hand) < at_least or (roots > 0 and rows > 0 and len(hand) < len(self._examples)):
            epoch, place = divmod(self.taken, len(self._examples))
            if self._order[0] != epoch:
                self._order = (
                    epoch,
                    np.random.default_rng([*self._seed, epoch]).permutation(len(self._examples)).tolist(),
                )
            hand.append(self._examples[self._order[1][place]])
            self.taken, roots, rows = self.taken + 1, roots - hand[-1].roots, rows - len(hand[-1].states)
        return hand
