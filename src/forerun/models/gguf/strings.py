"""Reads thousands of a GGUF array's strings at once. One by one, a large vocabulary takes most of a second."""

import numpy as np
from numpy.typing import NDArray

LENGTH_BYTES = 8  # each string follows its length, which is little-endian


def read_short_strings(data: bytes, most: int) -> tuple[list[str], int]:
    """The first strings in `data`, and the bytes that they take.

    It stops before a string that is empty, is longer than 255 bytes, holds a zero byte or is cut off.
    """
    if len(data) < LENGTH_BYTES:
        return [], 0
    raw = np.frombuffer(data, np.uint8)
    is_zero = raw == 0

    # A short string's length is one byte and seven zeros, which text does not look like.
    next_eight_are_zero = np.ndarray(len(data) - LENGTH_BYTES + 1, "<u8", is_zero, strides=1)
    starts = np.flatnonzero(next_eight_are_zero == 0x0101010101010100)[:most]
    ends = starts + LENGTH_BYTES + raw[starts]

    # A string is real if it begins where the one before it ends, and that one is real.
    follows = starts == np.concatenate(([0], ends[:-1]))
    count = _leading(follows & (ends <= len(data)))
    if count and np.count_nonzero(is_zero[: ends[count - 1]]) > 7 * count:
        zeros_so_far = np.cumsum(is_zero)[ends[:count] - 1]
        count = _leading(zeros_so_far == 7 * np.arange(1, count + 1))
    if not count:
        return [], 0

    # Each length shrinks to a single zero, so that one call decodes all of the strings and another separates them.
    size = int(ends[count - 1])
    marked = raw[:size].copy()
    marked[starts[:count]] = 0
    joined = marked[~is_zero[:size]].tobytes()
    return joined[1:].decode(errors="replace").split("\0"), size


def _leading(flags: NDArray[np.bool_]) -> int:
    """How many are true before the first false one."""
    return len(flags) if flags.all() else int(flags.argmin())
