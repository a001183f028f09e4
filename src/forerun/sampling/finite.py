"""The check that a row of logits describes a distribution."""

import math

from forerun.errors import EngineError
from forerun.tree import Floats


class NotFiniteError(EngineError):
    def __init__(self, message: str = "") -> None:
        super().__init__(
            message
            or "the model's logits are not finite. Either its weights are damaged (download it again), or numbers in "
            "its KV cache or weights are past float16's range (use --weights f32)"
        )


def is_finite(logits: Floats) -> bool:
    """One NaN or plus infinity spoils the row. Minus infinity is a probability of 0, which some tokens may have."""
    return math.isfinite(logits[logits.argmax()])  # argmax finds the first NaN, and is quicker than max


def check_finite(logits: Floats) -> None:
    if not is_finite(logits):
        raise NotFiniteError
