"""SpecTr's k-sequential selection (Sun et al., 2023)."""

from collections.abc import Sequence

import numpy as np

from forerun.sampling.distributions import residual
from forerun.sampling.rng import Rng
from forerun.tree import Probs
from forerun.verifying.ratio import Coupling, NodeRule


class Sequential(NodeRule):
    """Every draft gets the same test, against the target's law divided by a factor between 1 and their number."""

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
    return sum((1 - passing) ** failed for failed in range(count))


def _least_factor(target_probs: Probs, draft_probs: Probs, count: int) -> float:
    """By bisection. The upper end is returned, since a factor that is too small would bias the result."""
    always, never = target_probs >= count * draft_probs, target_probs <= draft_probs
    between = ~(always | never)  # only for these does the smaller side depend on the factor
    sure, scaled = draft_probs[always].sum(), target_probs[never & ~always].sum()
    target_probs, draft_probs = target_probs[between], draft_probs[between]
    low, high = 1.0, float(count)
    while high - low > 1e-6:
        factor = (low + high) / 2
        passing = sure + scaled / factor + np.minimum(draft_probs, target_probs / factor).sum()
        low, high = (factor, high) if _expected_trials(passing, count) > factor else (low, factor)
    return high
