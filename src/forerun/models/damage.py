"""Finds the marks of a broken download in a model's files: a Git LFS pointer, or a long run of zeros.

Intact files have zeros too, such as padding rows, biases and an untrained LoRA matrix. Those follow the rows of their
tensors. A download's gap starts and ends anywhere, and swallows whatever lies between.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from forerun.errors import ForerunError
from forerun.files import read_errors
from forerun.models.file_notes import remembered
from forerun.models.tensors import Tensor

LFS_POINTER = "version https://git-lfs"
# Evenly spaced reads, which take about a millisecond for each GB. Downloaders fetch pieces of a MiB or more.
_FEWEST_PROBES = 256
_LONGEST_STEP = 2**20 - 2**10
_PROBE_BYTES = 1024
_SCAN_BYTES = 2**16
_REMEMBERED_BYTES = 2**29
# This many zeros in a row do not occur by chance, even in a pruned matrix.
_EDGE_BYTES = 32
_NORM = re.compile(r"(norm|(^|\.)ln_\w+)\.weight$")


def check_not_pointer(path: Path) -> None:
    with read_errors(path), path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER.encode():
        raise ForerunError(f"{path} is a Git LFS pointer, not the file itself: download it again, or run git lfs pull")


def check_not_zeroed(tensors: Mapping[str, Tensor]) -> None:
    """Takes all the tensors of one or more files, and raises ForerunError if a file has a gap."""
    for path in dict.fromkeys(tensor.path for tensor in tensors.values()):
        in_file = {name: tensor for name, tensor in tensors.items() if tensor.path == path and tensor.size}
        if in_file and (gap := _describe_gap(path, in_file)):
            # On the hub the name is a link. Deleting only that would bring the same bytes back.
            raise ForerunError(
                f"{path.name} has only zeros in {gap}, as after a broken download: "
                f"delete {path.resolve()} and download it again"
            )


def _describe_gap(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Empty if there is none. A large file is probed only once, since later starts read its packed copy instead."""
    with path.open("rb") as file:

        def probe() -> str:
            gap = _TensorFile(file.fileno(), tensors).find_gap()
            return f"bytes {gap.start} to {gap.stop}" if gap else ""

        is_large = os.fstat(file.fileno()).st_size >= _REMEMBERED_BYTES
        return remembered("gap", path, file.fileno(), probe) if is_large else probe()


class _TensorFile:
    def __init__(self, descriptor: int, tensors: Mapping[str, Tensor]) -> None:
        self._descriptor = descriptor
        self._tensors = tensors
        self._start = min(tensor.offset for tensor in tensors.values())
        self._end = max(tensor.offset + tensor.size for tensor in tensors.values())

    def find_gap(self) -> range | None:
        last = self._end - _PROBE_BYTES
        step = max(_PROBE_BYTES, min(_LONGEST_STEP, (last - self._start) // _FEWEST_PROBES))
        checked = self._start
        for offset in [*range(self._start, last, step), last]:
            if offset >= checked and self._read(offset, _PROBE_BYTES) == bytes(_PROBE_BYTES):
                zeros = range(self._first_zero(offset), self._end_of_zeros(offset))
                if self._is_gap(zeros):
                    return zeros
                checked = zeros.stop
        return None

    def _is_gap(self, zeros: range) -> bool:
        if len(zeros) == self._end - self._start:
            return True
        matrices = [tensor for tensor in self._tensors.values() if len(tensor.shape) > 1]
        if any(self._tears_a_row(zeros, matrix) for matrix in matrices):
            return True
        # A matrix may start its training as zeros, and so may Gemma's norms, but no model keeps both side by side.
        norms = [tensor for name, tensor in self._tensors.items() if _NORM.search(name)]
        return any(_covers(zeros, norm) for norm in norms) and any(_covers(zeros, matrix) for matrix in matrices)

    def _tears_a_row(self, zeros: range, matrix: Tensor) -> bool:
        """Whether the zeros start or end in the middle of a row, in columns that the next row over fills."""
        row_bytes = matrix.size * matrix.shape[-1] // int(np.prod(matrix.shape))
        if len(zeros) < 2 * row_bytes:
            return False  # as in a causal mask or an identity matrix
        start = zeros.start - matrix.offset
        if row_bytes <= start < matrix.size and -start % row_bytes >= _EDGE_BYTES:
            return self._is_dense(zeros.start - row_bytes)
        stop = zeros.stop - matrix.offset
        if 0 < stop <= matrix.size - row_bytes and stop % row_bytes >= _EDGE_BYTES:
            return self._is_dense(zeros.stop - _EDGE_BYTES + row_bytes)
        return False

    def _is_dense(self, offset: int) -> bool:
        return bool(np.frombuffer(self._read(offset, _EDGE_BYTES), np.uint32).all())

    def _first_zero(self, offset: int) -> int:
        while offset > self._start:
            start = max(self._start, offset - _SCAN_BYTES)
            kept = self._read(start, offset - start).rstrip(b"\0")
            if kept:
                return start + len(kept)
            offset = start
        return self._start

    def _end_of_zeros(self, offset: int) -> int:
        for start in range(offset, self._end, _SCAN_BYTES):
            data = self._read(start, min(_SCAN_BYTES, self._end - start))
            if data != bytes(len(data)):
                return start + len(data) - len(data.lstrip(b"\0"))
        return self._end

    def _read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)


def _covers(zeros: range, tensor: Tensor) -> bool:
    return zeros.start <= tensor.offset and tensor.offset + tensor.size <= zeros.stop
