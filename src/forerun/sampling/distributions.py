"""Arithmetic on probability distributions over the vocabulary."""

import numpy as np

from forerun.tree import Probs


def residual(target_probs: Probs, taken: Probs) -> Probs:
    """The distribution to sample from after a rejection: max(target_probs - taken, 0), normalised.

    Two distributions that differ only by rounding can leave nothing, and then the target's own is returned.
    """
    left: Probs = np.maximum(target_probs - taken, 0)
    total = left.sum()
    return left / total if total > 0 else target_probs


def one_hot(token: int, size: int) -> Probs:
    probs = np.zeros(size)
    probs[token] = 1
    return probs


def entropy(probs: Probs) -> float:
    """In nats."""
    probs = probs[probs > 0]
    return float(-(probs * np.log(probs)).sum())
