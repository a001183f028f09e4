"""The tables that the weights of GGUF's IQ types index. They come from the gguf library."""

from functools import cache

import numpy as np

from forerun import _core


@cache
def load_codebook(packed: _core.Format) -> None:
    """Gives the kernels the format's codebook, if it has one. A matrix of such a format cannot be made before this."""
    if not packed.name.startswith("iq"):
        return
    from gguf import quants  # slow to import

    if packed.name.startswith("iq4"):
        values = np.array(quants.IQ4_NL.kvalues)
    else:
        kind = getattr(quants, packed.name.upper())
        kind.init_grid()
        values = kind.grid.ravel()
        if packed.name.startswith("iq1"):
            # Each entry is shifted up or down by an eighth. The kernels take both versions, counted in eighths.
            values = np.concatenate([values + kind.delta, values - kind.delta]) / kind.delta
    _core.set_codebook(packed, values.astype(np.int8))
