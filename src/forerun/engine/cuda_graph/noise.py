"""The keyed noise of csrc/kernels/noise.h, in PyTorch's operations."""

import torch
from torch import Tensor

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


def gumbel_noise(keys: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """[sequences, positions, tokens], from each sequence's key as two int32 words, the low one first."""
    low, high = keys[:, 0, None, None], keys[:, 1, None, None]
    schedule = low, high, low ^ high ^ 0x1BD11BDA
    # Signed words wrap as unsigned ones do. Only a shift to the right needs a mask.
    first = torch.arange(vocab_size, dtype=torch.int32, device=keys.device) + low
    second = positions.int()[:, :, None] + high
    for round_ in range(20):
        turn = _ROTATIONS[round_ % 8]
        first = first + second
        second = (second << turn | (second >> (32 - turn)) & (2**turn - 1)) ^ first
        if round_ % 4 == 3:
            injection = round_ // 4 + 1
            first, second = first + schedule[injection % 3], second + (schedule[(injection + 1) % 3] + injection)
    uniform = ((((first >> 1) & (2**31 - 1)).float() + 0.5) * 2**-31).clamp(max=1 - 2**-24)
    return -torch.log(-torch.log1p(-uniform))
