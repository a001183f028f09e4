"""SpecTr's k-sequential selection (Sun et al., 2023)."""

from collections.abc import Sequence

import numpy as np

from forerun.sampling.distributions import residual
from forerun.sampling.rng import Rng
from forerun.tree import Probs
from forerun.verifying.ratio import Coupling, NodeRule

_TOLERANCE = 1e-6  # of the factor; it costs that share of acceptance, and no exactness


class Sequential(NodeRule):
    """Every draft gets the same test, against target_probs divided by a factor between 1 and their number."""

    takes = ("ranked", "single", "independent")

    def couple(self, target_probs: Probs, draft_probs: Probs, count: int, distinct: bool) -> Coupling:
        factor = _least_factor(target_probs, draft_probs, count)

        def choose(tokens: Sequence[int], rng: Rng) -> int:
            for token in tokens:
                if rng.flip(target_probs[token] / (factor * draft_probs[token])):
                    return token
            passing = np.minimum(draft_probs, target_probs / factor)
            return rng.pick(residual(target_probs, passing * _expected_trials(passing.sum(), count)))

        return choose


def _expected_trials(passing: float, count: int) -> float:
    """How many of `count` drafts are tested on average, if each passes with this probability."""
    return sum((1 - passing) ** failed for failed in range(count))


def _least_factor(target_probs: Probs, draft_probs: Probs, count: int) -> float:
    """By bisection. The upper end is returned, since a factor that is too small would bias the result."""
    always = target_probs >= count * draft_probs
    never = target_probs <= draft_probs
    between = ~(always | never)  # only for these does the smaller side depend on the factor
    sure = draft_probs[always].sum()
    scaled = target_probs[never & ~always].sum()
    target_probs = target_probs[between]
    draft_probs = draft_probs[between]
    low = 1.0
    high = float(count)
    while high - low > _TOLERANCE:
        factor = (low + high) / 2
        passing = sure + scaled / factor + np.minimum(draft_probs, target_probs / factor).sum()
        if _expected_trials(passing, count) > factor:
            low = factor
        else:
            high = factor
    return high
