"""The most that any exact rule can accept of several drafts (Hu et al., 2025)."""

import numpy as np

from forerun.tree import Probs

_STEP = 0.25  # in the logarithm of time; the trapezoid rule is then exact to about 1e-12
# The integral runs from a time by which almost no clock has rung to one by which almost all have.
_FIRST_LOG_TIME = -30
_LAST_MEAN_WAITS = 40


def best_acceptance(target_probs: Probs, draft_probs: Probs, count: int, distinct: bool) -> float:
    """If the drafts all fall in a set more often than the target does, the difference is lost.

    The worst set holds the tokens that the drafter overrates most. Without replacement the drafts are taken to be drawn
    one after another, as they are here. The paper's formula gives each set the product of its probabilities instead.
    """
    possible = np.flatnonzero(draft_probs)
    order = possible[np.argsort(target_probs[possible] / draft_probs[possible])]
    probs = draft_probs[order]
    within = _all_within(probs, min(count, len(probs))) if distinct else np.cumsum(probs) ** count
    return float(1 - max(0, (within - np.cumsum(target_probs[order])).max()))


def _all_within(probs: Probs, count: int) -> Probs:
    """For each prefix, the chance that `count` draws without replacement all lie in it.

    Let each token ring at an exponential time. The draws leave the prefix if the rest ring while fewer than `count` of
    its own have.
    """
    outside = np.cumsum(probs[::-1])[::-1][1:]
    if not len(outside):
        return np.ones(1)
    times = np.exp(np.arange(_FIRST_LOG_TIME, np.log(_LAST_MEAN_WAITS / outside[-1]), _STEP))
    rung = np.zeros((count, len(times)))  # the chance that exactly so many of the prefix have rung by each time
    rung[0] = 1
    within = np.ones(len(probs))
    for place, rate in enumerate(outside):
        silent = np.exp(-probs[place] * times)
        rung[1:] = rung[1:] * silent + rung[:-1] * (1 - silent)
        rung[0] *= silent
        within[place] -= _STEP * (rate * times * np.exp(-rate * times)) @ rung.sum(axis=0)
    return within
