"""What a model's pass costs on this machine, learned from the passes that run anyway."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.backends.base import CostHint
from forerun.errors import check_integer, check_number

# The cost is linear in rows between these, and goes on past the last at the slope before it.
_KNOTS = np.array([1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128])
_WIDTHS = np.diff(_KNOTS)
_REACH = np.append(_WIDTHS[:-1], 2**30)
_REACHES: list[int] = _REACH.tolist()

_NOISE = 0.05  # of one timing
_DRIFT = 0.015  # of the machine's speed as a whole, from pass to pass
_FORGETTING = 3e-4  # the share of its first doubt that each figure regains in a pass
_RELEARNING = 0.05
_OUTLIER = 2.5  # standard deviations
# Prices swing by these many standard deviations in turn, and by half at most.
# Passes that were all of one size would teach nothing.
_SWINGS = (-0.3, 0.7, -0.9, 0.2)

# No machine's pass is quicker or slower than these, and the filter's products of figures between them stay finite.
LEAST_SECONDS, MOST_SECONDS = 1e-7, 1e4
_MOST_RATIO = 1e3  # of any figure, or its standard deviation, to the cost of one row

_PLACES = np.array([-100, *np.log2(_KNOTS[1:]), 100, 200])
_CORRELATION = np.exp(-np.abs(_PLACES[:, None] - _PLACES) / 2)


class PassCosts:
    """A Kalman filter over the cost of one row, the slope between each two knots, and two costs of context.

    Neighbouring slopes are correlated, so a pass of one size teaches something about the sizes near it. A load on
    the machine scales every figure at once, and the filter expects that kind of change the most.
    """

    def __init__(self, hint: CostHint) -> None:
        # Arithmetic hides behind reading until it takes about as long.
        hidden = np.clip(_KNOTS[1:] * hint.row / hint.reading, 0.25, 1)
        self._mean = np.array([hint.reading, *(hint.row * hidden), hint.slot, hint.pair])
        self._least_doubt = np.array([0, *np.maximum(self._mean[1:-2], 0.05 * hint.reading), hint.slot, hint.pair])
        self._least_doubt /= hint.reading
        self._covariance = self._doubt()
        self._hinted = self._mean.copy()  # scaled to this machine, once that is known
        self._hinted_reading = hint.reading
        self._surprises = 0
        self._lean, self._usual_rows = 0.0, 1.0
        self._prices: tuple[int, list[float]] | None = None
        self.timings = 0

    def seconds(self, rows: int, context: float, sequences: int = 1) -> float:
        """`context` is the mean over the sequences."""
        # Without NumPy, whose calls take tens of microseconds after a pass has emptied the processor's caches.
        mean: list[float] = self._mean.tolist()
        seconds, left = mean[0] + context * (sequences * mean[-2] + rows * mean[-1]), rows - 1
        for slope, reach in zip(mean[1:], _REACHES, strict=False):
            if left <= 0:
                break
            seconds, left = seconds + slope * min(left, reach), left - reach
        return max(seconds, mean[0] / 2)

    def doubt_of_rows(self, rows: int, context: float, sequences: int) -> float:
        """The standard deviation of what a pass of `rows` costs beyond a plain one, as a share of the plain one."""
        plain, wide = _features(sequences, context, sequences), _features(rows, context, sequences)
        plain_seconds = self.seconds(sequences, context, sequences)
        gradient = (wide - plain * (wide @ self._mean) / plain_seconds) / plain_seconds
        return math.sqrt(abs(gradient @ self._covariance @ gradient))

    def row_prices(self, context: float) -> list[float]:
        """Item n is the cost of adding a row to n rows, made to rise so that a greedy choice is the best one."""
        if self._prices is None or abs(self._prices[0] - context) > 32:
            swing = _SWINGS[self.timings % len(_SWINGS)] * np.sqrt(np.abs(self._covariance.diagonal()))
            half = np.maximum(self._mean, 0) / 2
            slopes = (2 * half + np.minimum(np.maximum(swing, -half), half))[1:-2]
            # A dear stretch may be noise, or a step that the cheaper rows after it help to pay for.
            slopes[:-1] = np.minimum(slopes[:-1], 0.7 * slopes[:-1] + 0.3 * slopes[1:])
            rising = np.maximum.accumulate(slopes) + max(0, self._mean[-1]) * context
            self._prices = int(context), [0.0, *rising.repeat(_WIDTHS).tolist()]
        return self._prices[1]

    def hopeful_seconds(self, rows: int, context: float) -> float:
        """What a probe is priced at. Timings from a bad moment must not price out the pass that would correct them."""
        return min(self.seconds(rows, context), float(_features(rows, context, 1) @ self._hinted))

    def borrow_scale(self, other: "PassCosts") -> None:
        """Assumes that this machine surprises both hints alike."""
        self._hinted *= other._mean[0] / other._hinted_reading * self._hinted_reading / self._hinted[0]
        if not self.timings:
            self._rescale(self._hinted[0] / self._mean[0])

    def observe(self, rows: int, context: float, sequences: int, seconds: float) -> None:
        if seconds <= 0:
            return
        features = _features(rows, context, sequences)
        expected = self.seconds(rows, context, sequences)
        leverage = self._covariance @ features
        variance = abs(float(features @ leverage)) + (_NOISE * expected) ** 2
        limit = _OUTLIER * math.sqrt(variance)
        direction = (seconds > expected + limit) - (seconds < expected - limit)
        self._surprises = self._surprises + direction if direction * self._surprises > 0 else direction
        # One surprise is a hiccup. Three are a new load, which may have changed the curve's shape too.
        # No hiccup makes a pass twice as fast.
        if not self.timings or abs(self._surprises) >= 3 or seconds < expected / 2:
            self._rescale(seconds / expected)
            self._surprises, forgetting = 0, _FORGETTING
            self._covariance += 0.5 * bool(self.timings) * self._doubt()
            # Whatever the shape, this size's cost is now known.
            self._covariance += self._mean[:, None] * self._mean
            leverage = self._covariance @ features
            variance = abs(float(features @ leverage)) + (_NOISE * seconds) ** 2
        else:
            error = min(limit, max(-limit, seconds - expected))
            # A slope may go below zero here: clipping it would bias noise upwards. Prices are clipped instead.
            floor = 0.5 * self._mean[0]
            self._mean += leverage * (error / variance)
            self._mean[0] = max(self._mean[0], floor)
            # Errors that follow the size of the pass mean that the slopes are wrong, however sure the filter was.
            self._lean += 0.1 * (error / math.sqrt(variance) * math.copysign(1, rows - self._usual_rows) - self._lean)
            self._usual_rows += 0.2 * (rows - self._usual_rows)
            forgetting = _RELEARNING if abs(self._lean) > 0.45 else _FORGETTING
        self._covariance -= leverage[:, None] * (leverage / variance)
        self._covariance += self._mean[:, None] * (_DRIFT**2 * self._mean) + forgetting * self._doubt()
        self._prices = None
        self.timings += 1

    def _rescale(self, factor: float) -> None:
        self._mean *= factor
        self._covariance *= factor**2
        self._prices = None

    def _doubt(self) -> NDArray[np.float64]:
        spread = 0.7 * np.maximum(self._mean, self._least_doubt * self._mean[0])
        spread[0] = 0.1 * self._mean[0]
        return np.asarray(spread[:, None] * spread * _CORRELATION)

    def state(self) -> dict[str, Any]:
        return {"mean": self._mean.tolist(), "covariance": self._covariance.tolist(), "timings": self.timings}

    def restore(self, state: dict[str, Any]) -> None:
        """Raises, and changes nothing, if `state` is not what some machine could have taught."""
        mean, covariance = np.array(state["mean"], float), np.array(state["covariance"], float)
        if (mean.shape, covariance.shape) != (self._mean.shape, self._covariance.shape):
            raise ValueError("the costs have another shape")
        most = _MOST_RATIO * check_number("the cost of a row", mean[0], LEAST_SECONDS, MOST_SECONDS)
        if not ((np.abs(mean) <= most).all() and (np.abs(covariance) <= most**2).all()):
            raise ValueError("the costs are out of range")
        self.timings = check_integer("timings", state["timings"], 0, 2**53)
        # Today's load is unknown. Rows that looked dearer than the hint get another chance.
        self._mean = np.minimum(mean, 0.7 * mean + 0.3 * self._hinted * (mean[0] / self._hinted[0]))
        self._covariance = covariance + 0.2**2 * np.outer(mean, mean) + 0.05 * self._doubt()


def _features(rows: int, context: float, sequences: int) -> NDArray[np.float64]:
    features = np.empty(len(_KNOTS) + 2)
    features[0], features[-2], features[-1] = 1, sequences * context, rows * context
    np.minimum(np.maximum(rows - _KNOTS[:-1], 0), _REACH, out=features[1:-2])
    return features
