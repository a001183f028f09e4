"""A trained drafter on the target's device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forerun.backends.base import Cache, Embeddings, Rows, output_rows
from forerun.backends.torch.arithmetic import TorchArithmetic, Turns
from forerun.backends.torch.attention import Sight, Store, mix
from forerun.backends.torch.paged import compact, copy_page, segments_of
from forerun.backends.trained import Job, TrainedBackend, tokens_of, window_of
from forerun.models.drafters.drafter import TrainedDrafter
from forerun.tree import Floats


class TorchTrained(TrainedBackend):
    def __init__(
        self,
        drafter: TrainedDrafter,
        like: Tensor,
        tables: tuple[Embeddings, Embeddings],
        pages: int,
        idle_pages: int,
    ) -> None:
        """Its weights go to the device and type of `like`. `tables` are the target's embeddings and its head."""
        super().__init__(drafter, pages, idle_pages)
        self._like, self._tables, self._store = like, tables, Store(pages, self.page_slots)

    def load(self) -> None:
        if hasattr(self, "_arithmetic"):
            return
        drafter, (table, head) = self.drafter, self._tables
        weights = {name: self._to_device(drafter.weights(name)) for name in self.network.shapes}
        weights |= {
            f"{name}.weight": self._to_device(drafter.head_rows(name, head.rows)) for name in self.network.heads
        }
        like = self._like  # a reference to this object would keep a replaced drafter until the next collection
        self._arithmetic = TorchArithmetic(
            weights, lambda tokens, name: torch.from_numpy(drafter.embed(tokens, name, table.rows)).to(like)
        )

    def _run(self, job: Job, work: Sequence[Rows], inputs: Floats | None) -> list[Floats]:
        memory = _Memory(self.drafter, self._store, work if self.network.attention else (), self._like.device)
        state = None if inputs is None else self._to_device(inputs)
        kept = output_rows(work) if any(item.outputs < len(item.tokens) for item in work) else None
        results = job.run(self.network, self._arithmetic, memory, state, tokens_of(work), kept)
        return [rows.float().cpu().numpy() for rows in results]

    def _to_device(self, rows: Floats) -> Tensor:
        return torch.from_numpy(rows).to(self._like)

    def _compact(self, cache: Cache, path: list[int]) -> None:
        compact(self._store, cache, path, self._like.device)

    def _copy_page(self, source: int, destination: int) -> None:
        copy_page(self._store, source, destination, self._like.device)


class _Memory:
    def __init__(self, drafter: TrainedDrafter, store: Store, work: Sequence[Rows], device: torch.device) -> None:
        self._drafter, self._store, self._segments = drafter, store, segments_of(work, device)
        if config := drafter.network.attention:
            positions = np.concatenate([own.positions for own in self._segments])
            self._turns = Turns(config, torch.from_numpy(positions).to(device))
            self._slots = torch.from_numpy(np.concatenate([own.new_slots for own in self._segments])).to(device)

    def remember(self, layer: int, keys: Tensor, values: Tensor) -> None:
        turned = self._turns(keys).to(values.dtype)
        self._store.write(layer, self._slots, *(own.transpose(0, 1)[None] for own in (turned, values.view_as(turned))))

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, mutual: bool = False) -> Tensor:
        config = self._drafter.network.attention
        assert config
        self.remember(layer, keys, values)
        turned, mixed = self._turns(queries).to(values.dtype).transpose(0, 1)[None], []
        keys, values = self._store.layers[layer]
        for own in self._segments:
            mask = own.mask(window_of(config, layer, self._drafter.window))
            mask = mask[:, -1:].expand_as(mask) if mutual and mask is not None else mask
            sight = Sight(own.rows, keys[None, :, own.slots], values[None, :, own.slots], mask)
            mixed.append(mix(turned[:, :, own.rows], sight, config.attention_scale, None, None))
        return torch.cat(mixed, dim=2)[0].transpose(0, 1).flatten(1)
