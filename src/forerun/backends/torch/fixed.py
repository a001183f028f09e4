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
_MOST_WASTED_PAGES = 1024  # of padding, over the whole batch
# Smaller page tables and trees are padded to these sizes, so that they share one graph.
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
        """`nodes` is [sequences, rows]. A row that does not write stands for a node that is in the KV cache."""
        slots, starts, ancestors = trees
        size = ancestors.shape[2]
        columns = torch.arange(slots.shape[1], device=slots.device)
        offsets = columns - starts[:, None]  # [sequences, columns]: from the first node
        committed = offsets < 0
        column_nodes = offsets.clamp(0, size - 1)
        is_ancestor = ancestors.take_along_dim(nodes[:, :, None], 1).take_along_dim(column_nodes[:, None], 2)
        self._visible = committed[:, None] | (is_ancestor & (offsets < size)[:, None])  # [sequences, rows, columns]
        node_positions = starts[:, None] + ancestors.sum(2).gather(1, column_nodes) - 1
        self._key_positions = torch.where(committed, columns, node_positions)
        # A slot that was never written may hold NaN, which a weight of zero would not hide.
        self._slots = slots.masked_fill(~self._visible.any(1), store.zero_slot)
        self._masks = {0: self._visible}  # by sliding window
        self.store = store
        self.positions = self._key_positions.gather(1, starts[:, None] + nodes)
        new_slots = trees.slots_of(nodes)
        if writes is not None:
            new_slots = new_slots.masked_fill(~writes, store.spare_slot)
        self.new_slots = new_slots.flatten()

    def attended_kv(self, keys: Tensor, values: Tensor, window: int) -> Iterator[AttendedKv]:
        if window not in self._masks:
            distances = self.positions[:, :, None] - self._key_positions[:, None]
            self._masks[window] = self._visible & (distances < window)
        batch_keys = keys[:, self._slots].transpose(0, 1)
        batch_values = values[:, self._slots].transpose(0, 1)
        yield AttendedKv(slice(None), batch_keys, batch_values, self._masks[window])


class FixedBackend(PagedBackend):
    def __init__(self, network: Any, model: Model, cost_hint: CostHint, pages: int, idle_pages: int) -> None:
        super().__init__(network, model, cost_hint, pages, idle_pages)
        self.graphs = Graphs(self.device)

    @staticmethod
    def suits(caches: Sequence[Cache], rows: int) -> bool:
        """Whether padding these to one shape costs little. Each sequence reads as many slots as the longest."""
        sequences = bucket(len(caches))
        pages = [len(cache.pages) for cache in caches]
        wasted_pages = len(pages) * max(pages) - sum(pages)
        return sequences * rows <= MOST_ROWS and wasted_pages <= _MOST_WASTED_PAGES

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
        in_order = torch.arange(path.shape[1], device=self.device)
        self.store.move(trees.slots_of(path).flatten(), trees.slots_of(in_order).flatten())

    def note_chain(self, cache: Cache, tokens: Sequence[int]) -> None:
        """Records what `logits` and `keep_path` have left in the cache's pending slots."""
        cache.pending_tokens, cache.pending_parents = list(tokens), list(range(-1, len(tokens) - 1))

    def _run(self, work: Sequence[Rows], taps: Sequence[int]) -> list[PassResult]:
        rows = bucket(max(len(item.tokens) for item in work))
        if not self.suits([item.cache for item in work], rows):
            return super()._run(work, taps)
        function = partial(self._padded_pass, taps)
        logits, states = self.graphs.run(("pass", *taps), function, self._padded_inputs(work, rows))
        wanted = [logits[at, len(item.tokens) - item.outputs : len(item.tokens)] for at, item in enumerate(work)]
        output_ends = np.cumsum([item.outputs for item in work])
        host_logits = np.split(torch.cat(wanted).cpu().numpy(), output_ends[:-1])
        host_states = states.cpu().numpy()
        return [PassResult(host_logits[at], host_states[:, at, : len(item.tokens)]) for at, item in enumerate(work)]

    def _padded_inputs(self, work: Sequence[Rows], rows: int) -> dict[str, NDArray[Any]]:
        sequences = bucket(len(work))
        size = bucket(max(len(item.cache.pending_tokens) + len(item.tokens) for item in work), _LEAST_NODES)
        starts = np.zeros(sequences, np.int64)
        nodes = np.zeros((sequences, rows), np.int64)
        tokens = np.zeros((sequences, rows), np.int64)
        writes = np.zeros((sequences, rows), bool)
        ancestors = np.tile(np.eye(size, dtype=bool), (sequences, 1, 1))
        for at, item in enumerate(work):
            count = len(item.tokens)
            first = len(item.cache.pending_tokens)
            end = first + count
            starts[at] = len(item.cache.tokens)
            tokens[at, :count] = item.tokens
            writes[at, :count] = True
            nodes[at] = np.minimum(first + np.arange(rows), end - 1)  # padding repeats the last node
            ancestors[at, :end, :end] = ancestry([*item.cache.pending_parents, *item.parents])
        return {
            "table": self.page_table([item.cache for item in work]),
            "starts": starts,
            "ancestors": ancestors,
            "nodes": nodes,
            "tokens": tokens,
            "writes": writes,
        }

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
