"""How much more of a mixture of experts a pass reads as it gets more rows.

A pass reads the union of its rows' experts. With independent routing, where one row uses the share `a` of them, n rows
would use 1 - (1 - a) ** n. Rows of one text overlap more than that, so each row after the first counts as only a
fraction of an independent one. That fraction is learned from the experts that passes really read.
"""

import math

import numpy as np
from numpy.typing import NDArray

from forerun.backends.base import CostHint

_FIRST_NOVELTY = 0.7
_LEARNING_STEP = 0.1
_NEARLY_ALL = 0.99  # of the experts; a pass that reads more says little about overlap


class ExpertUnion:
    def __init__(self, hint: CostHint) -> None:
        self._row_share = hint.row_experts / hint.all_experts
        self._cost_of_all = hint.all_experts / hint.reading
        self._novelty = _FIRST_NOVELTY

    def expected_share(self, rows: int) -> float:
        """Of all the experts, that a pass of this many rows will read."""
        return 1 - math.pow(1 - self._row_share, 1 + self._novelty * (rows - 1))

    def extra_cost(self, share: float) -> float:
        """Of reading this share of the experts and not just one row's, in passes of one row."""
        return (share - self._row_share) * self._cost_of_all

    def marginal_costs(self, count: int) -> NDArray[np.float64]:
        """What the second row adds to `extra_cost`, and the third, and so on."""
        unread = np.power(1 - self._row_share, 1 + self._novelty * np.arange(count + 1))
        return np.asarray(-np.diff(unread) * self._cost_of_all)

    def observe(self, rows: int, share: float) -> None:
        if rows > 1 and self._row_share <= share < _NEARLY_ALL:
            independent_rows = math.log1p(-share) / math.log1p(-self._row_share)
            self._novelty += _LEARNING_STEP * ((independent_rows - 1) / (rows - 1) - self._novelty)
