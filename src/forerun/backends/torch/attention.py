"""Attention over pages and trees, registered with transformers so that no model file is copied."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor

NAME = "forerun"


class KvStore:
    """Each layer's keys and values as [heads, slots, dimensions], made when the layer first runs.

    Two pages past the KV caches' serve passes of fixed shape: padding writes to the first, and the second stays zero.
    """

    def __init__(self, pages: int, page_slots: int) -> None:
        self.spare_slot = pages * page_slots
        self.zero_slot = (pages + 1) * page_slots
        self.slots = (pages + 2) * page_slots
        self.layers: dict[object, list[Tensor]] = {}

    def write(self, layer: object, slots: Tensor, *new: Tensor) -> list[Tensor]:
        """Takes keys and values as [sequences, heads, rows, dimensions], and returns all of the layer's."""
        if layer not in self.layers:
            self.layers[layer] = [like.new_empty(like.shape[1], self.slots, like.shape[3]) for like in new]
            for stored in self.layers[layer]:
                stored[:, self.spare_slot :] = 0
        for stored, rows in zip(self.layers[layer], new, strict=True):
            stored[:, slots] = rows.transpose(0, 1).flatten(1, 2)  # on mps, index_copy_ visits the whole store
        return self.layers[layer]

    def move(self, sources: Tensor, destinations: Tensor) -> None:
        for pair in self.layers.values():
            for stored in pair:
                stored[:, destinations] = stored[:, sources]


class AttendedKv(NamedTuple):
    """What some rows of a pass attend to."""

    rows: slice
    keys: Tensor  # [sequences, heads, slots, dimensions], as are the values
    values: Tensor
    mask: Tensor | None  # [sequences, rows, slots]


class Layout(Protocol):
    """Where a pass's rows go in the store, and what each may see."""

    store: KvStore
    new_slots: Tensor

    def attended_kv(self, keys: Tensor, values: Tensor, window: int) -> Iterator[AttendedKv]: ...


def attend(
    module: Any,
    query: Tensor,  # [sequences, heads, rows, dimensions], as are the next two
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    forerun_layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Writes the new keys and values to the layout's store, and attends. The arguments' names are transformers'."""
    if attention_mask is not None:
        raise NotImplementedError("the model makes a mask of its own")
    keys, values = forerun_layout.store.write(module, forerun_layout.new_slots, key, value)
    scale = scaling or query.shape[-1] ** -0.5
    attended_kv = forerun_layout.attended_kv(keys, values, _window(module, others))
    outputs = [mix(query[:, :, attended.rows], attended, scale, softcap, s_aux) for attended in attended_kv]
    output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)
    return output.transpose(1, 2).contiguous(), None


def _window(module: Any, arguments: dict[str, Any]) -> int:
    """Some models give their window only to the mask, which is not made here."""
    if arguments.get("sliding_window"):
        return int(arguments["sliding_window"])
    settings = vars(module.config)
    if not hasattr(type(module.config), "sliding_window"):  # left over from another architecture
        return 0
    layer_types = settings.get("layer_types")
    if layer_types:
        slides = layer_types[module.layer_idx] == "sliding_attention"
    else:
        slides = "sliding_window" not in arguments and settings.get("use_sliding_window", True)
    return int(settings.get("sliding_window") or 0) if slides else 0


def mix(query: Tensor, attended: AttendedKv, scale: float, cap: float | None, sinks: Tensor | None) -> Tensor:
    """Scaled dot-product attention.

    Heads that share keys become more rows of one head, since CUDA's masked kernel takes no grouped heads.
    """
    sequences, heads, rows, _ = query.shape
    _, keys, values, mask = attended
    group = heads // keys.shape[1]
    query = query.reshape(sequences, keys.shape[1], group * rows, -1)
    mask = None if mask is None else mask.repeat(1, group, 1)[:, None]
    if not cap and sinks is None:
        mixed = torch.nn.functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
        return mixed.reshape(sequences, heads, rows, -1)
    # PyTorch's fused attention has neither a cap on scores nor sinks.
    scores = (query @ keys.transpose(2, 3)).float() * scale
    if cap:
        scores = torch.tanh(scores / cap) * cap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    if sinks is not None:
        column = sinks.float().view(-1, group, 1).expand(sequences, -1, -1, rows).reshape(*scores.shape[:3], 1)
        scores = torch.cat([scores, column], dim=3)
    weights = scores.softmax(dim=3)[..., : keys.shape[2]]  # without the sinks' column
    return (weights.to(values.dtype) @ values).reshape(sequences, heads, rows, -1)


transformers.AttentionInterface.register(NAME, attend)
