"""Packs a checkpoint's matrices for the kernels."""

import logging
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import compress, pairwise

import numpy as np

from forerun import _core
from forerun.backends.native.codebooks import load_codebook
from forerun.backends.native.weight_cache import WeightCache
from forerun.errors import ForerunError
from forerun.machine import format_size, processor_name
from forerun.models.tensors import FLOAT_BYTES, Checkpoint, Tensor

FORMATS = ("auto", "f32", "f16", "bf16", "q8", "q4")
QUANTISED = ("q8", "q4")

# What a format holds, where float16 sets the limit: as the weights' own type, or as that of a block's scale.
_LARGEST_F16 = 65504
_LARGEST_WEIGHTS = {
    "f16": _LARGEST_F16,
    "q8": 127 * _LARGEST_F16,
    "q4": 4 * _LARGEST_F16,  # it may fit a scale of over an eighth
}
# A tensor with no weight above this would lose most of its bits in those formats.
_SMALLEST_NORMAL_F16 = 2.0**-14

# Small enough that a piece is still in the processor's cache when it is packed.
_PIECE_BYTES = 2**20

log = logging.getLogger("forerun")


@dataclass(frozen=True)
class Stack:
    """Tensors that take the same input, stacked into one matrix so that they cost one product."""

    tensors: Sequence[Tensor]
    is_vocabulary: bool = False
    keeps_type: bool = False

    def format(self, weights: str) -> _core.Format:
        if weights == "auto" or self.keeps_type:
            stored = {_core.STORED_TYPES.get(tensor.dtype, "f32") for tensor in self.tensors}
            return _core.Format[stored.pop() if len(stored) == 1 else "f32"]
        # Errors in the head reach the logits with nothing to average them out.
        return _core.Format["q8" if weights == "q4" and self.is_vocabulary else weights]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(tensor.shape[0] for tensor in self.tensors), self.tensors[0].shape[1]

    def parts(self, weights: str) -> list["Stack"]:
        """Tensors of different types stay apart where the next starts on a panel, the kernels' block of channels."""
        runs = [[self.tensors[0]]]
        channel = 0
        for before, tensor in pairwise(self.tensors):
            channel += before.shape[0]
            if weights == "auto" and tensor.dtype != before.dtype and channel % _core.PANEL == 0:
                runs.append([])
            runs[-1].append(tensor)
        return [replace(self, tensors=run) for run in runs]

    def packed_bytes(self, weights: str) -> int:
        return sum(_core.Matrix.bytes_for(part.format(weights), *part.shape) for part in self.parts(weights))


def reads_streams_faster() -> bool:
    """An Ice Lake core reads eight streams a third faster than one, and a Zen 5 core up to a quarter slower."""
    return "intel" in processor_name().lower()


def load_matrices(
    arena: _core.Arena, checkpoint: Checkpoint, stacks: Mapping[str, Stack], weights: str, threads: int
) -> dict[str, list[_core.Matrix]]:
    """Packs the stacks into the arena. One whose weights the format cannot hold keeps its stored type."""
    matrices, jobs = _lay_out(arena, stacks, weights)
    size = format_size(sum(stack.packed_bytes(weights) for stack in stacks.values()))
    out_of_range = np.zeros(len(jobs), np.uint8)  # a flag for each job
    if weights in QUANTISED and not checkpoint.is_temporary:
        flat = not reads_streams_faster()
        shapes = [(name, stack.shape) for name, stack in stacks.items()]
        layout = flat, shapes, _sources(stacks)
        cache = WeightCache(checkpoint.paths, weights, layout)
        if not cache.load(out_of_range, arena.bytes()):
            log.info("Quantising %s to %s, once (%s in %s)", checkpoint.name, weights, size, cache.folder)
            out_of_range[:] = _run(jobs, threads)
            cache.store(out_of_range, arena.bytes())
    else:
        types = {tensor.dtype for stack in stacks.values() for tensor in stack.tensors}
        unsupported = ", ".join(sorted(types - _core.STORED_TYPES.keys())).upper()
        if weights == "auto" and unsupported:
            raise ForerunError(f"{checkpoint.name} has tensors of type {unsupported}: try weights q8, or another file")
        out_of_range[:] = _run(jobs, threads)
    kept = {job.stack: stacks[job.stack] for job in compress(jobs, out_of_range)}
    if kept:
        log.info("%d matrices of %s are out of %s's range, and keep their type", len(kept), checkpoint.name, weights)
        extra = _core.Arena(sum(stack.packed_bytes("auto") for stack in kept.values()))
        kept_matrices, jobs = _lay_out(extra, kept, "auto")
        _run(jobs, threads)
        matrices |= kept_matrices
    return matrices


@dataclass(frozen=True)
class _PackingJob:
    """Packs one tensor into the channels of a matrix, from `channel` on."""

    stack: str
    tensor: Tensor
    matrix: _core.Matrix
    format: _core.Format
    channel: int

    def run(self) -> bool:
        """Returns whether the tensor is out of the format's range."""
        tensor = self.tensor
        unit = math.lcm(_core.PANEL, tensor.paired_rows or 1)
        step = max(1, _PIECE_BYTES // tensor.row_bytes // unit) * unit
        as_stored = _core.STORED_TYPES.get(tensor.dtype) == self.format.name or tensor.dtype in FLOAT_BYTES
        largest = 0.0
        for first in range(0, tensor.shape[0], step):
            count = min(step, tensor.shape[0] - first)
            if as_stored:
                rows = tensor.read_rows(first, count)
                stored = _core.Format[_core.STORED_TYPES[tensor.dtype]]
            else:
                rows = tensor.read_floats(first, count).reshape(-1).view(np.uint8)
                stored = _core.Format.f32
            largest = max(largest, self.matrix.pack(self.channel + first, rows, stored))
        limit = _LARGEST_WEIGHTS.get(self.format.name)
        return limit is not None and (largest > limit or 0 < largest < _SMALLEST_NORMAL_F16)


def _lay_out(
    arena: _core.Arena, stacks: Mapping[str, Stack], weights: str
) -> tuple[dict[str, list[_core.Matrix]], list[_PackingJob]]:
    matrices: dict[str, list[_core.Matrix]] = {name: [] for name in stacks}
    jobs = []
    flat = not reads_streams_faster()
    offset = 0
    for name, stack in stacks.items():
        for part in stack.parts(weights):
            load_codebook(part.format(weights))
            matrix = _core.Matrix(arena, offset, part.format(weights), *part.shape, flat)
            matrices[name].append(matrix)
            offset += part.packed_bytes(weights)
            channel = 0
            for tensor in part.tensors:
                jobs.append(_PackingJob(name, tensor, matrix, part.format(weights), channel))
                channel += tensor.shape[0]
    return matrices, jobs


def _sources(stacks: Mapping[str, Stack]) -> list[tuple[int, int]]:
    """Where each tensor is read from, and how. The config has a say in that, and is no part of the weights' files."""
    return [(tensor.offset, tensor.paired_rows) for stack in stacks.values() for tensor in stack.tensors]


def _run(jobs: Sequence[_PackingJob], threads: int) -> list[bool]:
    executor = ThreadPoolExecutor(threads)
    try:
        return list(executor.map(_PackingJob.run, jobs))
    finally:
        executor.shutdown(cancel_futures=True)
