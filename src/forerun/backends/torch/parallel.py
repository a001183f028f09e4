"""A model that transformers has split over several processes. Each holds the pages of its own heads.

Only rank 0 runs the loop, since planners that go by timing would disagree.
"""

import os
import signal
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

from forerun.backends.base import Cache, CostHint, PassResult, Rows
from forerun.backends.state.paged_kv import KvPages
from forerun.backends.torch.loader import TorchLoader, load_network
from forerun.backends.torch.paged import PagedBackend
from forerun.backends.torch.ranks import Ranks, local_rank_and_world_size
from forerun.errors import ForerunError
from forerun.models.model import Model


def lead_or_follow(model: Model, weights: str, device: str, threads: int) -> "ParallelLoader":
    """Only rank 0 returns. The others serve it, and end the process when it ends."""
    local_rank, count = local_rank_and_world_size()
    if device not in ("auto", "cuda" if torch.cuda.is_available() else "cpu"):
        raise ForerunError(f"transformers places each part of a split model itself: leave out the device {device}")
    config = model.transformers_config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or getattr(config, "num_attention_heads", count)
    if heads % count:
        raise ForerunError(
            f"{model.name} has {heads} key heads, which {count} processes cannot share: start fewer or more"
        )
    if model.adapter:
        raise ForerunError(f"{model.name} is an adapter, which cannot be merged into a split model: merge it first")
    loader = ParallelLoader(model, weights, f"cuda:{local_rank}" if torch.cuda.is_available() else "cpu", threads)
    if not loader.ranks.is_leader:
        loader.follow()
        raise SystemExit
    return loader


class ParallelLoader(TorchLoader):
    name = "tensor-parallel"

    def __init__(self, model: Model, weights: str, device: str, threads: int) -> None:
        super().__init__(model, weights, device, threads)
        self.ranks = Ranks(self._device)

    def follow(self) -> None:
        """Does what rank 0 orders, until it ends. The cached properties load the model and run its trial."""
        for number in (signal.SIGINT, signal.SIGTERM):  # the leader may have requests to finish
            signal.signal(number, signal.SIG_IGN)
        for name, *arguments in self.ranks.orders():
            if name == "load":
                assert self._network
            elif name == "try":
                assert self._paged_bytes is not None
            elif name == "table":
                self._table(*arguments)
            elif name == "start":
                backend = self.start(*arguments)
            elif name in ("compact", "copy_page"):
                getattr(backend.kv.memory, name)(*arguments)
            else:
                with torch.inference_mode():
                    getattr(backend, name)(*arguments)

    def spare_memory(self) -> int:
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if self._device.type == "cpu" else 1
        return super().spare_memory() // sharers

    def start(self, pages: int, idle_pages: int) -> "_Mirrored":
        if not self._paged_bytes:
            raise ForerunError(f"{self._model.name} runs on its own cache, so it cannot be split: leave backend out")
        with self.ranks.together("start", pages, idle_pages):
            return _Mirrored(self._network, self._model, self.cost_hint, pages, idle_pages, self.ranks)

    def _load(self, dtype: torch.dtype | str) -> Any:
        with self.ranks.together("load"):
            split = DistributedConfig(tp_plan="auto")
            return load_network(self._model, dtype, self._device, distributed_config=split)

    def _table(self, is_head: bool) -> Any:
        table = super()._table(is_head)
        with self.ranks.together("table", is_head):
            return table.full_tensor() if isinstance(table, DTensor) else table

    @cached_property
    def _paged_bytes(self) -> int:
        assert self._network
        with self.ranks.together("try"):
            return super()._paged_bytes


class _Mirrored(PagedBackend):
    """Whatever touches the model or the store, the others do too. Which pages are whose, only the leader knows."""

    def __init__(
        self, network: Any, model: Model, cost_hint: CostHint, pages: int, idle_pages: int, ranks: Ranks
    ) -> None:
        super().__init__(network, model, cost_hint, pages, idle_pages)
        self._ranks = ranks
        self.kv.memory = _MirroredPages(self.kv.memory, ranks)

    def _run_to_layer(self, work: Sequence[Rows], layer: int) -> list[PassResult]:
        with self._ranks.together("_run_to_layer", _for_broadcast(work), layer):
            return super()._run_to_layer(work, layer)

    def _run(self, work: Sequence[Rows], taps: Sequence[int]) -> list[PassResult]:
        with self._ranks.together("_ragged_pass", _for_broadcast(work), False):
            return super()._run(work, taps)


class _MirroredPages:
    def __init__(self, memory: KvPages, ranks: Ranks) -> None:
        self._memory = memory
        self._ranks = ranks

    def compact(self, table: Sequence[int], first: int, sources: Sequence[int]) -> None:
        with self._ranks.together("compact", table, first, sources):
            self._memory.compact(table, first, sources)

    def copy_page(self, source: int, destination: int) -> None:
        with self._ranks.together("copy_page", source, destination):
            self._memory.copy_page(source, destination)


def _for_broadcast(work: Sequence[Rows]) -> list[Rows]:
    return [item._replace(cache=_without_tokens(item.cache)) for item in work]


def _without_tokens(cache: Cache) -> Cache:
    """Of the committed tokens, a pass needs only their number."""
    committed: Any = range(len(cache.tokens))
    return Cache(committed, cache.pending_tokens, cache.pending_parents, cache.pages)
