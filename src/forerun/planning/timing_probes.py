"""Varies the size of a pass now and then, since costs are learned only from the passes that run."""

from collections.abc import Sequence

from forerun.planning.costs import PassCosts
from forerun.planning.search import Search
from forerun.planning.source_stats import TableStats

# While passes are plain, this share of the time may go to wider ones.
_EXPLORATION_SHARE = 0.003
_EXTRA_ROWS = 2
# A wider pass is charged at least this much of a plain pass, so that cheap rows do not make probes frequent.
_LEAST_CHARGE = 0.1
# No more than this is saved up for one, so that rows that are wrongly thought dear still get timed.
_MOST_SAVED = 0.5
# A plain pass is forced only after this many passes with drafts.
_DRAFTS_PER_PLAIN_PASS = 3
# The plain pass's own estimate grows stale: this many passes with drafts count as one more standard deviation.
_DRAFTS_PER_DEVIATION = 8


class TimingProbes:
    def __init__(self, target_costs: PassCosts) -> None:
        self._costs = target_costs
        self._exploration_budget = 0.0  # in plain passes
        self.drafts_since_plain = 0  # timed passes with a draft since the last one without

    def widen_if_due(self, search: Search, tables: Sequence[TableStats], steps: int) -> None:
        """Plain passes say nothing of what rows cost, so a long run of them is broken by selecting a few more nodes.

        `steps` is the number of steps that this call stands for, with those that the back-off skipped.
        """
        batch = len(search.requests)
        if search.has_draft:
            self._exploration_budget = min(0, self._exploration_budget)
            return
        self._exploration_budget += _EXPLORATION_SHARE * steps
        rows = batch + _EXTRA_ROWS
        extra_cost = self._costs.seconds(rows, search.context, batch) / search.plain_seconds - 1
        charge = max(extra_cost, _LEAST_CHARGE)
        if self._exploration_budget > min(charge, _MOST_SAVED):
            search.select(tables, least_rows=rows)
            if search.has_draft:  # the tables may have had no guess
                self._exploration_budget -= charge

    def needs_plain_pass(self, search: Search) -> bool:
        """Whether to drop the draft because it may not beat a plain pass, which only timing one can settle."""
        if not search.has_draft or self.drafts_since_plain < _DRAFTS_PER_PLAIN_PASS:
            return False
        rows = len(search.picks)
        batch = len(search.requests)
        deviations = 1 + self.drafts_since_plain / _DRAFTS_PER_DEVIATION
        margin = self._costs.extra_cost_deviation(rows, search.context, batch) * deviations
        pessimistic_cost = self._costs.seconds(rows, search.context, batch) / search.plain_seconds + margin
        expected_tokens = sum(pick.chance for pick in search.picks) / batch
        return expected_tokens < pessimistic_cost

    def record_pass(self, had_draft: bool) -> None:
        self.drafts_since_plain = self.drafts_since_plain + 1 if had_draft else 0
