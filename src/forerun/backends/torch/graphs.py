"""Functions of fixed shape, captured once as CUDA graphs and then replayed. Elsewhere they are simply called."""

import gc
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.errors import first_line

Inputs = Mapping[str, torch.Tensor]
Outputs = tuple[torch.Tensor, ...]

_MOST_GRAPHS = 64  # each keeps its logits

log = logging.getLogger("forerun")


class Graphs:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: OrderedDict[Hashable, tuple[Inputs, Callable[[], Outputs]]] = OrderedDict()
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.captures = 0  # that were tried
        self.failures = 0

    def run(self, name: Hashable, function: Callable[[Inputs], Outputs], arrays: Mapping[str, NDArray[Any]]) -> Outputs:
        """`function` may depend only on `name` and what it is given, and must bear being run again.

        Nothing here waits for the device. The results last until the next call.
        """
        key = name, *((label, array.shape) for label, array in arrays.items())
        on_host = {label: torch.from_numpy(array) for label, array in arrays.items()}
        if key not in self._kept:
            on_device = {label: tensor.to(self._device, copy=True) for label, tensor in on_host.items()}
            self._kept[key] = on_device, self._capture(partial(function, on_device))
            self.captures += 1
            if len(self._kept) > _MOST_GRAPHS:
                self._kept.popitem(last=False)
        self._kept.move_to_end(key)
        inputs, replay = self._kept[key]
        for label, tensor in on_host.items():
            inputs[label].copy_(tensor, non_blocking=True)
        return replay()

    def _capture(self, function: Callable[[], Outputs]) -> Callable[[], Outputs]:
        if self._pool is None:
            return function
        with torch.cuda.device(self._device):
            function()  # makes the store and the libraries' workspaces
            usual_mode = torch.cuda.get_sync_debug_mode()
            try:
                # A failed capture can spoil the stream, so whatever would make it fail is looked for first.
                torch.cuda.set_sync_debug_mode("error")
                function()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # for this shape alone: experts are chosen on the host only past some size
                self._note_failure(error)
                return function
            finally:
                torch.cuda.set_sync_debug_mode(usual_mode)
            graph = torch.cuda.CUDAGraph()
            stream = torch.cuda.current_stream()
            try:
                with _no_collection(), torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                    results = function()
            except RuntimeError as error:  # running out of memory is one too: a graph needs more than a plain call
                self._note_failure(error)
                self._pool = None  # it may be left half-open, so no further shape is captured
                return function
            finally:
                torch.cuda.set_stream(stream)  # a capture that fails as it ends stays on its own stream

        def replay() -> Outputs:
            graph.replay()
            return results

        return replay

    def _note_failure(self, error: RuntimeError) -> None:
        if not self.failures:
            log.warning("Some passes cannot be CUDA graphs, so they are slower: %s", first_line(error))
        self.failures += 1


@contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing a dropped engine's graphs would spoil a capture that is under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def bucket(size: int, least: int = 1) -> int:
    """The power of two that `size` is padded to."""
    return max(least, 1 << (size - 1).bit_length())


def padded(rows: Sequence[Any], kind: Any, filler: int = 0, least: int = 1) -> NDArray[Any]:
    """The rows as one array, with both dimensions padded to a bucket, and at least `least` columns."""
    array = np.full((bucket(len(rows)), bucket(max(1, *map(len, rows)), least)), filler, kind)
    for row, values in zip(array, rows, strict=False):
        row[: len(values)] = values
    return array
