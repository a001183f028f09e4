"""MXFP4 matrices in safetensors files, as gpt-oss is published. They are read as GGUF's blocks, which the kernels take.

A block has 32 weights of 4 bits and one power of two. `NAME_blocks` holds the weights, and `NAME_scales` the powers.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from forerun.models.tensors import Checkpoint, Tensor

_BLOCK_WEIGHTS = 32
# Byte i after the scale has weight i in its low half, and weight i + 16 in its high half.
_GGUF_BLOCK = np.dtype([("scale", "u1"), ("bytes_0_to_7", "<u8"), ("bytes_8_to_15", "<u8")])


@dataclass(frozen=True, kw_only=True)
class _Mxfp4(Tensor):
    levels: Tensor  # byte i of a block has weight 2i in its low half, and weight 2i + 1 in its high half
    scales: Tensor

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        return self.read_range(range(first, first + count))

    def read_range(self, rows: range) -> NDArray[np.uint8]:
        pairs = self.levels.read_range(rows).astype("<u2")
        one_to_a_byte = (pairs | pairs << 4) & 0x0F0F
        eights = one_to_a_byte.view("<u8").reshape(-1, 4)  # NumPy is far faster on whole words
        blocks = np.empty(len(eights), _GGUF_BLOCK)
        blocks["scale"] = self.scales.read_range(rows)
        blocks["bytes_0_to_7"] = eights[:, 0] | eights[:, 2] << 4
        blocks["bytes_8_to_15"] = eights[:, 1] | eights[:, 3] << 4
        return blocks.view(np.uint8)


def with_mxfp4_joined(checkpoint: Checkpoint) -> Checkpoint:
    """Each `NAME_blocks` takes in its scales, and becomes one matrix with the rows of all its experts."""
    tensors = dict(checkpoint.tensors)
    for name, levels in checkpoint.tensors.items():
        if not name.endswith("_blocks"):
            continue
        scales_name = name.removesuffix("_blocks") + "_scales"
        scales = tensors.pop(scales_name, None)
        if scales is None:
            raise checkpoint.mismatch(f"{scales_name!r:.100} is missing")
        are_bytes = levels.dtype == scales.dtype == "u8"
        if not (are_bytes and scales.shape and levels.shape == (*scales.shape, _BLOCK_WEIGHTS // 2)):
            raise checkpoint.mismatch(f"{name!r:.100} and its scales are not in MXFP4")
        tensors[name] = _joined(levels, scales)
    return replace(checkpoint, tensors=tensors)


def _joined(levels: Tensor, scales: Tensor) -> Tensor:
    rows = math.prod(scales.shape[:-1])
    columns = scales.shape[-1] * _BLOCK_WEIGHTS
    return _Mxfp4(
        levels.path,
        levels.offset,
        "mxfp4",
        (rows, columns),
        levels.size + scales.size,
        levels=replace(levels, shape=(rows, columns // 2)),
        scales=replace(scales, shape=(rows, scales.shape[-1])),
    )
