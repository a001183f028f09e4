"""What one source costs, and how often it is worth it."""

import math
from collections import Counter
from typing import Any

from forerun.drafting.base import Source
from forerun.errors import check_number
from forerun.planning.costs import PassCosts

# A source that is not being used may spend this share of the time on showing that it should be,
_PROBING_SHARE = 0.005
# and this share of the time that it has saved, so that a run of bad luck does not silence a good one for long.
_REINVESTED = 0.05
_FADING = 0.98
_PRIOR_TRIALS = 3.0
_RESTING_FADING, _FEWEST_TRIALS = 0.99, 0.25
_TIMINGS_WORTH_KEEPING = 4
# Learning from a timing takes a third as long as a small drafter's step, so once they are many, most are let go.
_MANY_TIMINGS, _STEPS_PER_TIMING, _USUAL_ROWS = 32, 5, 8


class SourceStats:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.name = source.name
        self.costs = PassCosts(source.cost_hint) if source.cost_hint else None
        self.ask_seconds = 0.0  # for a source without a model: of one guess and its share of learning
        self._last_ask_seconds = 0.0
        self.purse = 0.0  # seconds to spend on probes
        self.proven = False  # it has been right at least a few times
        self.served = not source.occasional  # some request has had a use for it
        self._hits = self._unheeded = 0
        self.queries = 0  # in this step
        self.seconds = 0.0
        self.total_seconds = 0.0
        self.decisions = Counter[str]()
        self._rescues, self._trials = (source.prior_acceptance if self.costs else 0.3) * _PRIOR_TRIALS, _PRIOR_TRIALS

    @property
    def rescue_rate(self) -> float:
        """How often it has the target's token when the sources that cost less do not."""
        return self._rescues / self._trials

    @property
    def hoped_rate(self) -> float:
        """An upper bound on that, so that a rival of which little is known gets a turn."""
        return min(1, self.rescue_rate + 0.5 / math.sqrt(self._trials))

    def rest(self) -> None:
        """Another model has the step, so what is known of this one grows older."""
        self.decisions["rested: another drafter gives tokens sooner"] += 1
        if self._trials > _FEWEST_TRIALS:
            self._rescues, self._trials = _RESTING_FADING * self._rescues, _RESTING_FADING * self._trials

    def is_worth_asking(self, token_seconds: float, on_its_own_line: bool) -> bool:
        """For a table, where a right guess would save `token_seconds`. Only about half of those get a row."""
        seconds = max(self.ask_seconds, self.seconds / self.queries) if self.queries > 3 else self.ask_seconds
        return token_seconds * (0.5 if on_its_own_line else self.rescue_rate / 2) > seconds

    def record(self, rescued: bool, pass_seconds: float) -> None:
        fading = _FADING if self.costs else _FADING**0.25  # tables are right seldom, and in bursts
        self._rescues = fading * self._rescues + rescued
        self._trials = fading * self._trials + 1
        self._hits += rescued
        self.proven |= self._hits >= 3
        self.purse = min(self.purse + rescued * _REINVESTED * pass_seconds, max(self.purse, pass_seconds))

    def record_timing(self, rows: int, context: float, sequences: int, seconds: float) -> None:
        assert self.costs
        self._unheeded = (self._unheeded + 1) % _STEPS_PER_TIMING
        if not self._unheeded or self.costs.timings < _MANY_TIMINGS or rows > _USUAL_ROWS * sequences:
            self.costs.observe(rows, context, sequences, seconds)

    def record_audition(self, hits: int, trials: int) -> None:
        """An excerpt understates a drafter, so it counts against one only if every guess missed."""
        self.proven = hits > 0
        if not hits or hits / trials > self.rescue_rate:
            self._rescues, self._trials = self._rescues / 2 + hits, self._trials / 2 + trials

    def close_step(self, pass_seconds: float) -> None:
        if not self.queries or not self.costs:
            self.purse += _PROBING_SHARE * pass_seconds
        if self.queries and not self.costs:
            self.purse = min(self.purse, self.ask_seconds + pass_seconds / 10)
            # A first guess reads the whole prompt, so a rise counts only when it is seen twice.
            seconds, self._last_ask_seconds = (
                min(self.seconds / self.queries, self._last_ask_seconds),
                self.seconds / self.queries,
            )
            self.ask_seconds += (seconds - self.ask_seconds) * (1 if seconds > 3 * self.ask_seconds else 0.2)
        self.total_seconds += self.seconds
        self.queries, self.seconds = 0, 0.0

    def state(self) -> dict[str, Any]:
        assert self.costs
        return {
            "costs": self.costs.state(),
            "rescue_rate": self.rescue_rate,
            "purse": self.purse,
            "proven": self.proven,
        }

    def restore(self, state: dict[str, Any]) -> None:
        assert self.costs
        if state["costs"]["timings"] >= _TIMINGS_WORTH_KEEPING:
            self.costs.restore(state["costs"])
        # The next text may be another kind, so the old rate is only half of the new start.
        self._rescues = (self._rescues + check_number("", state["rescue_rate"], 0, 1) * self._trials) / 2
        self.purse = max(0, check_number("", state["purse"], -1e9, 1e9))
        self.proven = state["proven"] is True and state["rescue_rate"] > 0.3
