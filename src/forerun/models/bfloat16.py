"""NumPy lacks bfloat16, so its bits are held as integers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def narrowed(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """The bits of the nearest bfloat16."""
    return ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)


def widened(values: NDArray[Any]) -> NDArray[np.float32]:
    """From any floats, or from the bits of bfloat16."""
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)
