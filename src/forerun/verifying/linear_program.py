"""Small linear programs."""

import numpy as np

from forerun.tree import Probs


def maximise(gains: Probs, matrix: Probs, limits: Probs) -> Probs:
    """The x in [0, 1] that maximises `gains @ x` with `matrix @ x <= limits`. Zero must be feasible."""
    from scipy.optimize import Bounds, LinearConstraint, milp

    # With no integers this is HiGHS's simplex, without linprog's checks, which take longer than the solving.
    result = milp(-gains, bounds=Bounds(0, 1), constraints=LinearConstraint(matrix, ub=limits))
    return np.zeros(len(gains)) if result.x is None else np.clip(result.x, 0, 1)
