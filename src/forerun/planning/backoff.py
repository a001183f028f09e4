"""Planning takes time too. On a very small model or under load, it is skipped for a few steps while it does not pay."""

_SHARE = 0.008  # of the time that fruitless planning may take
_PATIENCE = 4  # fruitless steps for each step of nap
_LONGEST = 8


class BackOff:
    def __init__(self) -> None:
        self.length = 0
        self.napping = False
        self._left = 0
        self._fruitless = 0
        self._last_share = 0.0

    def skip_step(self) -> bool:
        self.napping = self._left > 0
        self._left -= self.napping
        return self.napping

    def record(self, paid: bool, share: float) -> None:
        """`share` is the step's planning time over a plain pass's. One dear step, such as a probe, does not count."""
        self._fruitless = 0 if paid else self._fruitless + 1
        usual, self._last_share = min(share, self._last_share), share
        self._left = self.length = min(_LONGEST, self._fruitless // _PATIENCE, int(usual / _SHARE))

    def wake(self) -> None:
        """The next request may be another kind of text."""
        self._left, self.napping = 0, False
        self._fruitless = min(self._fruitless, 2 * _PATIENCE)
