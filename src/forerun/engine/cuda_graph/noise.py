"""The keyed noise of csrc/kernels/noise.h, in PyTorch's operations."""

import torch
from torch import Tensor

# The generator is Threefry-2x32 (Salmon et al., 2011), and these are its constants.
_ROUNDS = 20
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_ROUNDS_PER_INJECTION = 4


def gumbel_noise(keys: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[sequences, positions, tokens], from each sequence's key as two int32 words, the low one first."""
    low = keys[:, 0, None, None]
    high = keys[:, 1, None, None]
    schedule = low, high, low ^ high ^ _KEY_PARITY
    # Signed words wrap as unsigned ones do. Only a shift to the right needs a mask.
    first = torch.arange(vocab_size, dtype=torch.int32, device=keys.device) + low
    second = positions.int()[:, :, None] + high
    for round_ in range(_ROUNDS):
        rotation = _ROTATIONS[round_ % len(_ROTATIONS)]
        first = first + second
        second = (second << rotation | (second >> (32 - rotation)) & (2**rotation - 1)) ^ first
        if (round_ + 1) % _ROUNDS_PER_INJECTION == 0:
            injection = round_ // _ROUNDS_PER_INJECTION + 1
            first = first + schedule[injection % 3]
            second = second + (schedule[(injection + 1) % 3] + injection)
    bits = (first >> 1) & (2**31 - 1)
    uniform = ((bits.float() + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))
