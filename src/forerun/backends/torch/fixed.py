"""Passes padded to a few fixed shapes, so that a GPU can replay them as graphs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.backends.base import Cache, CostHint, PassResult, Rows
from forerun.backends.torch.attention import AttendedKv, KvStore
from forerun.backends.torch.graphs import Graphs, Inputs, Outputs, bucket, padded
from forerun.backends.torch.paged import PagedBackend
from forerun.backends.torch.states import chosen_states
from forerun.models.model import Model
from forerun.tree import ancestry

# Past this many rows a pass is limited by arithmetic, so padding is no longer free.
MOST_ROWS = 128
_MOST_WASTED_PAGES = 1024
_LEAST_PAGES = 8
_LEAST_NODES = 32


class Trees(NamedTuple):
    """A pending tree for each sequence."""

    slots: Tensor  # [sequences, columns]: of the committed tokens, and then of the nodes
    starts: Tensor  # [sequences]: the column of the first node
    ancestors: Tensor  # [sequences, nodes, nodes], each node included

    def slots_of(self, nodes: Tensor) -> Tensor:
        return self.slots.gather(1, self.starts[:, None] + nodes)


class _PaddedLayout:
    def __init__(self, store: KvStore, trees: Trees, nodes: Tensor, writes: Tensor | None) -> None:
        """`nodes` is [sequences, rows]. A row that does not write stands for a node that is in the cache."""
        (slots, starts, ancestors), size = trees, trees.ancestors.shape[2]
        columns = torch.arange(slots.shape[1], device=slots.device)
        offsets = columns - starts[:, None]
        committed, at = offsets < 0, offsets.clamp(0, size - 1)
        lines = ancestors.take_along_dim(nodes[:, :, None], 1).take_along_dim(at[:, None], 2)
        self._sees = committed[:, None] | (lines & (offsets < size)[:, None])
        self._places = torch.where(committed, columns, starts[:, None] + ancestors.sum(2).gather(1, at) - 1)
        # A slot that was never written may hold NaN, which a weight of zero would not hide.
        self._slots = slots.masked_fill(~self._sees.any(1), store.zero_slot)
        self._masks = {0: self._sees}
        self.store, self.positions = store, self._places.gather(1, starts[:, None] + nodes)
        new_slots = trees.slots_of(nodes)
        self.new_slots = (new_slots if writes is None else new_slots.masked_fill(~writes, store.spare_slot)).flatten()

    def attended_kv(self, keys: Tensor, values: Tensor, window: int) -> Iterator[AttendedKv]:
        if window not in self._masks:
            self._masks[window] = self._sees & (self.positions[:, :, None] - self._places[:, None] < window)
        seen_keys, seen_values = (kept[:, self._slots].transpose(0, 1) for kept in (keys, values))
        yield AttendedKv(slice(None), seen_keys, seen_values, self._masks[window])


class FixedBackend(PagedBackend):
    def __init__(self, network: Any, model: Model, cost_hint: CostHint, pages: int, idle_pages: int) -> None:
        super().__init__(network, model, cost_hint, pages, idle_pages)
        self.graphs = Graphs(self.device)

    @staticmethod
    def suits(caches: Sequence[Cache], rows: int) -> bool:
        """Whether padding these to one shape costs little. Each sequence reads as many slots as the longest."""
        sequences, pages = bucket(len(caches)), [len(cache.pages) for cache in caches]
        return sequences * rows <= MOST_ROWS and len(pages) * max(pages) - sum(pages) <= _MOST_WASTED_PAGES

    def page_table(self, caches: Sequence[Cache]) -> NDArray[np.int64]:
        """Padded both ways with the store's spare page."""
        return padded([cache.pages for cache in caches], np.int64, self.total_pages, _LEAST_PAGES)

    def trees(self, table: Tensor, starts: Tensor, ancestors: Tensor) -> Trees:
        slots = table[:, :, None] * self.page_slots + torch.arange(self.page_slots, device=self.device)
        return Trees(slots.flatten(1), starts, ancestors.expand(len(table), -1, -1))

    def logits(self, trees: Trees, nodes: Tensor, tokens: Tensor, writes: Tensor | None = None) -> Tensor:
        """One pass that never leaves the device. `nodes` and `tokens` are [sequences, rows]."""
        return self._logits_and_states(trees, nodes, tokens, writes, ())[0]

    def keep_path(self, trees: Trees, path: Tensor) -> None:
        """Moves these nodes, [sequences, depth], to the start of the pending slots."""
        line = torch.arange(path.shape[1], device=self.device)
        self.store.move(trees.slots_of(path).flatten(), trees.slots_of(line).flatten())

    def note_chain(self, cache: Cache, tokens: Sequence[int]) -> None:
        """Records what `logits` and `keep_path` have left in the cache's pending slots."""
        cache.pending_tokens, cache.pending_parents = list(tokens), list(range(-1, len(tokens) - 1))

    def _run(self, work: Sequence[Rows], taps: Sequence[int]) -> list[PassResult]:
        sequences, rows = bucket(len(work)), bucket(max(len(item.tokens) for item in work))
        if not self.suits([item.cache for item in work], rows):
            return super()._run(work, taps)
        size = bucket(max(len(item.cache.pending_tokens) + len(item.tokens) for item in work), _LEAST_NODES)
        starts, (nodes, tokens) = np.zeros(sequences, np.int64), np.zeros((2, sequences, rows), np.int64)
        writes, ancestors = np.zeros((sequences, rows), bool), np.tile(np.eye(size, dtype=bool), (sequences, 1, 1))
        for at, (cache, new, parents, *_) in enumerate(work):
            first, end = len(cache.pending_tokens), len(cache.pending_tokens) + len(new)
            starts[at], tokens[at, : len(new)], writes[at, : len(new)] = len(cache.tokens), new, True
            nodes[at] = np.minimum(first + np.arange(rows), end - 1)
            ancestors[at, :end, :end] = ancestry([*cache.pending_parents, *parents])
        table = self.page_table([item.cache for item in work])
        arrays = {"table": table, "starts": starts, "ancestors": ancestors, "nodes": nodes, "tokens": tokens}
        function = partial(self._padded_pass, taps)
        logits, states = self.graphs.run(("pass", *taps), function, {**arrays, "writes": writes})
        wanted = [logits[at, len(item.tokens) - item.outputs : len(item.tokens)] for at, item in enumerate(work)]
        split = np.split(torch.cat(wanted).cpu().numpy(), np.cumsum([item.outputs for item in work])[:-1])
        on_the_host = states.cpu().numpy()
        return [PassResult(rows, on_the_host[:, at, : len(work[at].tokens)]) for at, rows in enumerate(split)]

    def _padded_pass(self, taps: Sequence[int], inputs: Inputs) -> Outputs:
        trees = self.trees(inputs["table"], inputs["starts"], inputs["ancestors"])
        return self._logits_and_states(trees, inputs["nodes"], inputs["tokens"], inputs["writes"], taps)

    def _logits_and_states(
        self, trees: Trees, nodes: Tensor, tokens: Tensor, writes: Tensor | None, taps: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        layout = _PaddedLayout(self.store, trees, nodes.expand_as(tokens), writes)
        result = self.network(
            input_ids=tokens,
            position_ids=layout.positions,
            use_cache=False,
            output_hidden_states=bool(taps),
            forerun_layout=layout,
        )
        return result.logits[:, :, : self.vocab_size].float(), chosen_states(result, taps, self._depth)
