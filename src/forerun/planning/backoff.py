"""Skips planning for a few steps while it does not pay for its own time, as on a very small model or under load."""

_WASTED_SHARE = 0.008  # planning that does not pay may take this share of the time
_FAILURES_PER_SKIP = 4  # the back-off grows by one step after this many planned steps that did not pay
_MOST_SKIPS = 8  # so that a stretch that is easy to draft is soon noticed
_SKIPS_AFTER_RESUMING = 2


class BackOff:
    def __init__(self) -> None:
        self.period = 1  # one step in this many is planned
        self.skipping = False  # whether the current step is skipped
        self._skips_left = 0
        self._failures = 0  # planned steps in a row that did not pay
        self._last_share = 0.0

    def skip_step(self) -> bool:
        """Whether to skip the step that is starting. Call it once for each step."""
        self.skipping = self._skips_left > 0
        if self.skipping:
            self._skips_left -= 1
        return self.skipping

    def record(self, paid: bool, share: float) -> None:
        """Call it after a planned step. `share` is the step's planning time over the time of a plain pass."""
        self._failures = 0 if paid else self._failures + 1
        usual_share = min(share, self._last_share)  # one dear step, such as a probe, does not count
        self._last_share = share
        self._skips_left = min(_MOST_SKIPS, self._failures // _FAILURES_PER_SKIP, int(usual_share / _WASTED_SHARE))
        self.period = 1 + self._skips_left

    def resume(self) -> None:
        """Plans the next step, and starts again from a short back-off if that does not pay."""
        self._skips_left = 0
        self.skipping = False
        self._failures = min(self._failures, _SKIPS_AFTER_RESUMING * _FAILURES_PER_SKIP)
