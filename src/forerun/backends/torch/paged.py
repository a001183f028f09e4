"""Ragged batches of trees in one pass of a transformers model, over the paged KV cache."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun import _core
from forerun.backends.base import WHOLE_PASS, CostHint, PassResult, PassSpec, Rows, output_rows
from forerun.backends.state.caches import PagedCaches
from forerun.backends.state.paged_kv import PagedKv
from forerun.backends.torch import attention
from forerun.backends.torch.states import chosen_states, state_entering
from forerun.errors import EngineError
from forerun.models.model import Model
from forerun.tree import Floats, ancestry


class Segment:
    """One sequence's rows of a pass, and the slots that each may see."""

    def __init__(self, item: Rows, first_row: int, device: torch.device) -> None:
        cache = item.cache
        count = len(item.tokens)
        committed = len(item.cache.tokens)
        ancestors = ancestry([*cache.pending_parents, *item.parents])
        self._key_positions = np.concatenate([np.arange(committed), committed + ancestors.sum(axis=1) - 1])
        self._visible = np.concatenate([np.ones((count, committed), bool), ancestors[-count:]], axis=1)
        self._device = device
        self._masks: dict[int, torch.Tensor | None] = {}  # by sliding window
        slots = _slots_of(cache.pages)[: len(self._key_positions)]
        self.rows = slice(first_row, first_row + count)
        self.positions = self._key_positions[-count:]
        self.new_slots = slots[-count:]
        is_contiguous = bool((np.diff(cache.pages) == 1).all())  # then reading them needs no copy
        self.slots = slice(slots[0], slots[-1] + 1) if is_contiguous else torch.from_numpy(slots).to(device)

    def mask(self, window: int) -> torch.Tensor | None:
        if window not in self._masks:
            visible = self._visible
            if window:
                visible = visible & (self.positions[:, None] - self._key_positions < window)
            self._masks[window] = None if visible.all() else torch.from_numpy(visible[None]).to(self._device)
        return self._masks[window]


def segments_of(work: Sequence[Rows], device: torch.device) -> list[Segment]:
    starts = accumulate((len(item.tokens) for item in work), initial=0)
    return [Segment(item, start, device) for item, start in zip(work, starts, strict=False)]


class _RaggedLayout:
    def __init__(self, store: attention.KvStore, segments: Sequence[Segment], new_slots: torch.Tensor) -> None:
        self.store = store
        self.new_slots = new_slots
        self._segments = segments

    def attended_kv(self, keys: torch.Tensor, values: torch.Tensor, window: int) -> Iterator[attention.AttendedKv]:
        for segment in self._segments:
            slots = segment.slots
            yield attention.AttendedKv(segment.rows, keys[None, :, slots], values[None, :, slots], segment.mask(window))


class PagedBackend(PagedCaches):
    shows_states = True

    def __init__(self, network: Any, model: Model, cost_hint: CostHint, pages: int, idle_pages: int) -> None:
        self.vocab_size = model.vocab_size
        self.context = model.context
        self.cost_hint = cost_hint
        self.device = network.device
        self.network = network
        self._depth = model.dimensions.layers
        self.store = attention.KvStore(pages, _core.PAGE_SLOTS)
        self.kv = PagedKv(StorePages(self.store, self.device))
        super().__init__(pages, _core.PAGE_SLOTS, idle_pages, [self.kv])
        network.set_attn_implementation(attention.NAME)

    @staticmethod
    def may_suit(network: Any) -> bool:
        """A short trial text cannot show what depends on long distances, so other kinds of layer are ruled out here."""
        text = network.config.get_text_config()
        kinds = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        local = getattr(text, "attention_chunk_size", None) or getattr(text, "attention_layers", None)
        return bool(network.is_backend_compatible()) and not kinds and not local

    @property
    def page_bytes(self) -> int:
        """Once it has run."""
        total = sum(tensor.nbytes for pair in self.store.layers.values() for tensor in pair)
        return total // self.store.slots * self.page_slots

    @torch.inference_mode()
    def forward(self, work: Sequence[Rows], spec: PassSpec = WHOLE_PASS) -> list[PassResult]:
        is_to_an_exit = spec.view and spec.view.is_early_exit and spec.taps == [spec.view.exit]
        if spec.inputs is not None or (spec.view and not is_to_an_exit):
            raise EngineError("PyTorch runs the whole model, or up to an early exit for the states there")
        if not work:
            return []
        self.begin_pass(work)
        results = self._run_to_layer(work, spec.view.exit) if spec.view else self._run(work, spec.taps)
        for item in work:
            if spec.view is None or item.cache.is_scratch:
                self.add_pending(item)
        return results

    def _run(self, work: Sequence[Rows], taps: Sequence[int]) -> list[PassResult]:
        result = self._ragged_pass(work, bool(taps))
        output_ends = list(accumulate(item.outputs for item in work))
        all_logits = result.logits[0, : output_ends[-1], : self.vocab_size].float().cpu().numpy()
        logits = np.split(all_logits, output_ends[:-1])
        if not taps:
            return list(map(PassResult, logits))
        return list(map(PassResult, logits, _split_states(chosen_states(result, taps, self._depth)[:, 0], work)))

    def _run_to_layer(self, work: Sequence[Rows], layer: int) -> list[PassResult]:
        """It gives no logits, and the target's pass will compute these layers again."""
        states = state_entering(self.network, layer, self._depth, lambda: self._ragged_pass(work, False))
        no_logits = np.empty((0, self.vocab_size), np.float32)
        return [PassResult(no_logits, item_states) for item_states in _split_states(states, work)]

    def _ragged_pass(self, work: Sequence[Rows], with_states: bool) -> Any:
        device = self.device
        segments = segments_of(work, device)
        new_slots = _joined([segment.new_slots for segment in segments], device)
        return self.network(
            input_ids=_joined([item.tokens for item in work], device)[None],
            position_ids=_joined([segment.positions for segment in segments], device)[None],
            use_cache=False,
            output_hidden_states=with_states,
            logits_to_keep=_joined([output_rows(work) or [0]], device),
            forerun_layout=_RaggedLayout(self.store, segments, new_slots),
        )


class StorePages:
    """A store, as the memory of a `PagedKv`."""

    def __init__(self, store: attention.KvStore, device: torch.device) -> None:
        self._store = store
        self._device = device

    def compact(self, table: Sequence[int], first: int, sources: Sequence[int]) -> None:
        slots = _slots_of(table)
        self._move(slots[list(sources)], slots[first : first + len(sources)])

    def copy_page(self, source: int, destination: int) -> None:
        self._move(_slots_of([source]), _slots_of([destination]))

    @torch.inference_mode()
    def _move(self, sources: NDArray[np.int64], destinations: NDArray[np.int64]) -> None:
        self._store.move(_joined([sources], self._device), _joined([destinations], self._device))


def _split_states(states: torch.Tensor, work: Sequence[Rows]) -> list[Floats]:
    """From [taps, rows, width] for the whole pass."""
    ends = list(accumulate(len(item.tokens) for item in work))
    return np.split(states.float().cpu().numpy(), ends[:-1], axis=1)


def _joined(parts: Sequence[Any], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device)


def _slots_of(pages: Sequence[int]) -> NDArray[np.int64]:
    return (np.array(pages, np.int64)[:, None] * _core.PAGE_SLOTS + np.arange(_core.PAGE_SLOTS)).reshape(-1)
