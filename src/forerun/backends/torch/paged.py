"""Ragged batches of trees in one pass of a transformers model, over the paged cache."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun import _core
from forerun.backends.base import Cache, CostHint, Rows, output_rows
from forerun.backends.pages import PagedCaches
from forerun.backends.torch import attention
from forerun.backends.torch.states import chosen_states, state_entering
from forerun.errors import EngineError
from forerun.models.model import Model
from forerun.tree import Floats, ancestry


class Segment:
    """One sequence's rows of a pass, and the slots that each may see."""

    def __init__(self, item: Rows, first_row: int, device: torch.device) -> None:
        cache, count, committed = item.cache, len(item.tokens), len(item.cache.tokens)
        ancestors = ancestry([*cache.pending_parents, *item.parents])
        self._places = np.concatenate([np.arange(committed), committed + ancestors.sum(axis=1) - 1])
        self._sees = np.concatenate([np.ones((count, committed), bool), ancestors[-count:]], axis=1)
        self._device, self._masks = device, dict[int, torch.Tensor | None]()
        slots = _slots_of(cache.pages)[: len(self._places)]
        self.rows = slice(first_row, first_row + count)
        self.positions, self.new_slots = self._places[-count:], slots[-count:]
        in_a_run = bool((np.diff(cache.pages) == 1).all())  # then reading them needs no copy
        self.slots = slice(slots[0], slots[-1] + 1) if in_a_run else torch.from_numpy(slots).to(device)

    def mask(self, window: int) -> torch.Tensor | None:
        if window not in self._masks:
            sees = self._sees & (self.positions[:, None] - self._places < window) if window else self._sees
            self._masks[window] = None if sees.all() else torch.from_numpy(sees[None]).to(self._device)
        return self._masks[window]


def segments_of(work: Sequence[Rows], device: torch.device) -> list[Segment]:
    starts = accumulate((len(item.tokens) for item in work), initial=0)
    return [Segment(item, start, device) for item, start in zip(work, starts, strict=False)]


class _RaggedLayout:
    def __init__(self, store: attention.Store, segments: Sequence[Segment], new_slots: torch.Tensor) -> None:
        self.store, self.new_slots, self._segments = store, new_slots, segments

    def sights(self, keys: torch.Tensor, values: torch.Tensor, window: int) -> Iterator[attention.Sight]:
        for own in self._segments:
            yield attention.Sight(own.rows, keys[None, :, own.slots], values[None, :, own.slots], own.mask(window))


class PagedBackend(PagedCaches):
    def __init__(self, network: Any, model: Model, cost_hint: CostHint, pages: int, idle_pages: int) -> None:
        super().__init__(pages, _core.PAGE_SLOTS, idle_pages)
        self.vocab_size, self.context, self.cost_hint = model.vocab_size, model.context, cost_hint
        self.store = attention.Store(pages, self.page_slots)
        self._network, self.device, self._depth = network, network.device, model.dimensions.layers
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

    def forward(self, work: Sequence[Rows], wanted: NDArray[np.bool_] | None = None) -> list[Floats]:
        return [logits for logits, _ in self.inspect(work, ())]

    @torch.inference_mode()
    def inspect(
        self, work: Sequence[Rows], layers: Sequence[int], wanted: NDArray[np.bool_] | None = None
    ) -> list[tuple[Floats, Floats]]:
        if not all(self.has_room(item.cache, len(item.tokens)) for item in work):
            raise EngineError("the cache is full: raise memory")
        results = self._run(work, layers) if work else []
        for item in work:
            self.note_pending(item)
        return results

    @torch.inference_mode()
    def begin(self, work: Sequence[Rows], layer: int) -> list[Floats]:
        """The target's pass will compute these layers again."""
        parts = []
        for cache, tokens, parents, new, _ in work:
            fork = Cache(cache.tokens, list(tokens[:-new]), list(parents[:-new]), cache.pages)
            parts.append(Rows(fork, tokens[-new:], parents[-new:], 0))
        states = state_entering(self._network, layer, self._depth, lambda: self._ragged_pass(parts, False))
        return np.split(states[0].float().cpu().numpy(), list(accumulate(item.outputs for item in work))[:-1])

    def _run(self, work: Sequence[Rows], layers: Sequence[int]) -> list[tuple[Floats, Floats]]:
        result, counts = self._ragged_pass(work, bool(layers)), list(accumulate(item.outputs for item in work))
        logits = result.logits[0, : counts[-1], : self.vocab_size].float().cpu().numpy()
        states = chosen_states(result, layers, self._depth)[:, 0].cpu().numpy()
        ends = list(accumulate(len(item.tokens) for item in work))
        return list(zip(np.split(logits, counts[:-1]), np.split(states, ends[:-1], axis=1), strict=True))

    def _ragged_pass(self, work: Sequence[Rows], with_states: bool) -> Any:
        device, segments = self.device, segments_of(work, self.device)
        return self._network(
            input_ids=_joined([item.tokens for item in work], device)[None],
            position_ids=_joined([segment.positions for segment in segments], device)[None],
            use_cache=False,
            output_hidden_states=with_states,
            logits_to_keep=_joined([output_rows(work) or [0]], device),
            forerun_layout=_RaggedLayout(self.store, segments, _joined([own.new_slots for own in segments], device)),
        )

    def _compact(self, cache: Cache, path: list[int]) -> None:
        compact(self.store, cache, path, self.device)

    def _copy_page(self, source: int, destination: int) -> None:
        copy_page(self.store, source, destination, self.device)


@torch.inference_mode()
def compact(store: attention.Store, cache: Cache, path: list[int], device: torch.device) -> None:
    if path and path[-1] >= len(path):
        pending = _slots_of(cache.pages)[len(cache.tokens) :]
        store.move(_joined([pending[path]], device), _joined([pending[: len(path)]], device))


@torch.inference_mode()
def copy_page(store: attention.Store, source: int, destination: int, device: torch.device) -> None:
    store.move(_joined([_slots_of([source])], device), _joined([_slots_of([destination])], device))


def _joined(parts: Sequence[Any], device: torch.device) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(parts, dtype=np.int64)).to(device)


def _slots_of(pages: Sequence[int]) -> NDArray[np.int64]:
    return (np.array(pages, np.int64)[:, None] * _core.PAGE_SLOTS + np.arange(_core.PAGE_SLOTS)).reshape(-1)
