"""Examples laid end to end."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forerun.training.examples import Example

_ROWS_PER_ROOT = 4  # at most, in a batch: a prompt's rows take memory, and give no loss


class Span(NamedTuple):
    """One example's part of a batch."""

    rows: slice
    roots: slice


class Batch:
    """It has a row for each position. A root is a row that a draft could start from: one within an answer."""

    def __init__(self, examples: Sequence[Example], device: torch.device, stride: int = 1, phase: int = 0) -> None:
        """Takes every `stride`th root. Another `phase` takes others."""

        def joined(parts: Iterable[np.ndarray]) -> Tensor:
            return torch.from_numpy(np.concatenate(list(parts))).to(device)

        self.spans: list[Span] = []
        roots = []
        last_rows = []
        row_count = root_count = 0
        for example in examples:
            end = row_count + len(example.states)
            first_root = end - example.roots + phase % min(stride, example.roots)
            example_roots = np.arange(first_root, end, stride)
            roots.append(example_roots)
            last_rows.append(np.full(len(example_roots), end - 1))
            self.spans.append(Span(slice(row_count, end), slice(root_count, root_count + len(example_roots))))
            row_count = end
            root_count += len(example_roots)
        self.roots = joined(roots)  # [roots]
        self._last_rows = joined(last_rows)  # [roots]: where each root's answer ends

        self.tokens = joined(example.tokens[:-1] for example in examples).long()  # [rows]
        self.next_tokens = joined(example.tokens[1:] for example in examples).long()
        self.positions = joined(np.arange(len(example.states)) for example in examples)
        state_bits = joined(example.states.view(np.int16) for example in examples)
        self.states = state_bits.view(torch.bfloat16).float()  # [rows, taps x width]
        # [rows, top tokens]
        self.top_tokens = joined(_for_every_row(example.top_tokens, example) for example in examples).long()
        self.top_probs = joined(_for_every_row(example.top_probs, example) for example in examples)

    def rows_at(self, depth: int) -> tuple[Tensor, Tensor]:
        """The row this far on from each root, and whether its answer goes that far."""
        rows = self.roots + depth
        return rows.minimum(self._last_rows), rows <= self._last_rows


class BatchSampler:
    """Gives batches without end, shuffling again for each epoch. `taken` is all that it needs to resume."""

    def __init__(self, examples: Sequence[Example], seed: Sequence[int], taken: int = 0) -> None:
        self.taken = taken  # examples, over all epochs
        self._examples = examples
        self._seed = seed
        self._epoch: int | None = None
        self._order: list[int] = []

    def next_batch(self, roots: int, at_least: int = 1) -> list[Example]:
        """About so many roots, in `at_least` examples. Long prompts with short answers make a smaller batch."""
        batch: list[Example] = []
        roots_left = roots
        rows_left = _ROWS_PER_ROOT * roots
        while len(batch) < at_least or (roots_left > 0 and rows_left > 0 and len(batch) < len(self._examples)):
            example = self._next_example()
            batch.append(example)
            roots_left -= example.roots
            rows_left -= len(example.states)
        return batch

    def _next_example(self) -> Example:
        epoch, index = divmod(self.taken, len(self._examples))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([*self._seed, epoch]).permutation(len(self._examples)).tolist()
        self.taken += 1
        return self._examples[self._order[index]]


def _for_every_row(labels: np.ndarray, example: Example) -> np.ndarray:
    """Only the answer's rows have labels. The prompt's get zeros."""
    prompt_rows = len(example.states) - len(labels)
    return np.pad(labels, ((prompt_rows, 0), (0, 0)))
