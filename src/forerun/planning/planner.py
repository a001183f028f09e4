"""Decides at each step which sources to ask, and how much of what they say to verify."""

from collections.abc import Sequence

from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, FixedPlan, Outcome, Source, Step, roots
from forerun.drafting.resources import Resources
from forerun.errors import ForerunError
from forerun.planning.backoff import BackOff
from forerun.planning.calibration import Calibration, Estimate
from forerun.planning.cost_file import CostFile
from forerun.planning.costs import PassCosts
from forerun.planning.model_steps import draft_with_a_model
from forerun.planning.search import Notes, Pick, Search
from forerun.planning.source_stats import SourceStats
from forerun.tree import DraftTree

_PACE_FADING = 0.9
_ROW_PROBING_SHARE = 0.003
_DRAFTS_PER_PLAIN_TIMING = 3
_PLAIN_PASSES_PER_TIMING = 4  # learning from a pass takes time too
_MOST_OTHER_ROWS = 64  # past this, each row costs the same
_SURE_COPY = 0.9
_PROMPT_ROWS = 16  # a pass with this many other rows is reading a prompt


class Planner(Drafter):
    """Maximises expected tokens less the tokens that the time spent would have given at the recent rate."""

    def __init__(self, resources: Resources, sources: list[Source]) -> None:
        if len({source.name for source in sources}) < len(sources):
            raise ForerunError("a planner takes each kind of source once")
        self.parts = sources
        self._clock = resources.clock
        self._accounts = [SourceStats(source) for source in sources]
        self._tables = [account for account in self._accounts if not account.costs]
        self._models = [account for account in self._accounts if account.costs]
        self._costs = PassCosts(resources.target_cost_hint())
        self._file = CostFile(resources.cost_file(), self._costs, self._models)
        self._lend_scale()
        self._calibration = Calibration()
        self._nap = BackOff()
        self._children: int | None = None  # the most that a node may have
        self._notes: dict[DraftRequest, Notes] = {}
        self._search: Search | None = None
        self._plain_seconds = 0.0
        self._crowded = 0.0  # the share of recent passes that read a prompt too
        self._row_purse = 0.0  # in plain passes
        self._recent_tokens = self._recent_passes = 1.0  # time is counted in plain passes, which load does not change
        self._steps = self._plain_steps = self._rows = self._drafted_since_plain = self._other_rows = 0

    def keep_to_chains(self) -> None:
        self._children = 1

    def fixed_plan(self) -> FixedPlan | None:
        return FixedPlan(self._models[0].source, None) if len(self._models) == 1 else None

    def should_leave_fixed_plan(self, requests: Sequence[DraftRequest]) -> bool:
        def is_sure(request: DraftRequest) -> bool:
            sources = (account.source for account in self._tables if account.source.serves(request))
            answers = (source.guess([DraftQuery(request, ())], 1)[0] for source in sources)
            return request.depth_limit > 0 and any(own.chances and own.chances[0] > _SURE_COPY for own in answers)

        return all(map(is_sure, requests))

    def share_pass(self, rows: int) -> None:
        self._other_rows = min(rows, _MOST_OTHER_ROWS)
        self._crowded += (1 - _PACE_FADING) * ((rows >= _PROMPT_ROWS) - self._crowded)

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        if any(request.sampler.constraint or request.prediction for request in requests):
            self._nap.wake()  # sure guesses may come at any step
        if self._nap.skip_step():
            self._steps += 1
            self._plain_steps += 1
            self._rows += len(requests)
            return roots(requests)
        notes = [self._fresh_notes(request) for request in requests]
        batch = len(requests)
        context = sum(len(request.tokens) for request in requests) / batch
        self._plain_seconds = self._costs.seconds(batch, context, batch)
        prices = self._costs.row_prices(context)
        # A token that would have come in a pass that reads a prompt anyway saves only its row.
        riding = min(self._plain_seconds, batch * prices[_MOST_OTHER_ROWS])
        usual = self._plain_seconds + min(self._crowded, 0.6) * (riding - self._plain_seconds)
        speed_up = self._recent_tokens / self._recent_passes
        # If drafting has been losing time, the estimates behind it are too hopeful, so time is priced higher.
        rate = (speed_up if speed_up > 1 else max(speed_up, 0.75) ** -2) * batch / usual
        prices = prices[self._other_rows :]
        search = Search(
            requests, notes, self._calibration, self._clock, prices, self._plain_seconds, rate, self._children
        )
        self._search = search
        self._probe_tables(search)
        search.select(self._tables)
        draft_with_a_model(self._models, self._tables, search, self._plain_seconds)
        if not self._other_rows:  # a shared pass is not timed
            self._probe_rows(search, context)
            if self._needs_a_plain_timing(search, context):
                return roots(requests)
        return search.trees()

    def observe(self, step: Step) -> None:
        search, self._search = self._search, None
        if search is None and self._nap.napping:
            return
        begin = self._clock()
        self._observe(step, search)
        if search:
            thinking = self._clock() - begin + step.draft_seconds
            gained = sum(len(outcome.said) - 1 for outcome in step.outcomes)
            # Under load a right guess saves little more than its row costs, which may not cover the planning.
            paid = gained * (1 - search.row_price(len(search.requests))) > search.rate * thinking * (
                len(step.outcomes) > 1
            )
            self._nap.record(paid, thinking / self._plain_seconds)

    def _observe(self, step: Step, search: Search | None) -> None:
        for account in self._accounts:
            if account.queries or search is None:  # a source that is resting does not learn either
                start = self._clock()
                account.source.observe(step)
                account.seconds += self._clock() - start
        if search is None:
            return
        for outcome in step.outcomes:
            self._learn(outcome, search.row_price(len(search.requests)))
        for account in self._accounts:
            account.close_step(self._plain_seconds * (1 + self._nap.length))
        batch, rows = len(step.outcomes), sum(len(outcome.tree) for outcome in step.outcomes)
        followed_a_draft = self._drafted_since_plain > 0
        self._steps += 1
        self._plain_steps += rows == batch
        self._rows += rows
        if step.pass_seconds is None or not batch:
            return
        self._drafted_since_plain = self._drafted_since_plain + 1 if rows > batch else 0
        if (
            rows > batch
            or followed_a_draft
            or self._plain_steps % _PLAIN_PASSES_PER_TIMING == 1
            or self._costs.timings < 8
        ):
            context = sum(outcome.length for outcome in step.outcomes) / batch
            self._costs.observe(rows, context, batch, step.pass_seconds)
            self._plain_seconds = self._costs.seconds(batch, context, batch)
            self._lend_scale()
        # Catching up and hiccups say nothing of the rate from here on.
        seconds = step.pass_seconds + min(step.draft_seconds, 2 * self._plain_seconds)
        said = sum(len(outcome.subject.tokens) - outcome.length for outcome in step.outcomes) / batch
        self._recent_tokens = _PACE_FADING * self._recent_tokens + said
        self._recent_passes = _PACE_FADING * self._recent_passes + seconds / self._plain_seconds

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        if notes := self._notes.pop(request, None):
            self._calibration.carry_over(notes.trust)
        if not self._notes:
            self._nap.wake()
        self._file.save_if_due()

    def explain(self) -> list[str]:
        sizes = (1, 2, 4, 8, 16)
        prices = ", ".join(f"{self._costs.seconds(rows, 0) * 1e3:.1f}" for rows in sizes)
        lines = [
            f"A pass of {', '.join(map(str, sizes))} rows costs about {prices} ms, from {self._costs.timings} timings.",
            f"Drafting paid in {self._steps - self._plain_steps} of {self._steps} steps, "
            f"with {self._rows / max(1, self._steps):.1f} rows a pass.",
        ]
        for account in (account for account in self._accounts if account.served):
            cost = account.costs.seconds(1, 0) if account.costs else account.ask_seconds
            lines.append(
                f"{account.name} costs {cost * 1e3:.2f} ms a {'step' if account.costs else 'guess'} and took "
                f"{account.total_seconds:.2f} s in all. It has the token {account.rescue_rate:.0%} of the times that "
                f"{'the tables' if account.costs else 'other tables'} lack it."
            )
            lines += [f"  In {count} of the steps: {decision}." for decision, count in account.decisions.most_common()]
        return lines

    def _lend_scale(self) -> None:
        for account in self._accounts:
            if account.costs:
                account.costs.borrow_scale(self._costs)

    def _fresh_notes(self, request: DraftRequest) -> Notes:
        notes = self._notes.get(request) or self._notes.setdefault(request, Notes(self._calibration.first_trust()))
        notes.spots = {}
        return notes

    def _probe_tables(self, search: Search) -> None:
        """A guess need not be verified to be judged: the pass gives the true token at the root anyway."""
        for account in self._tables:
            served = next((n for n, request in enumerate(search.requests) if account.source.serves(request)), None)
            account.served |= served is not None
            if served is None or account.is_worth_asking(1 / search.rate, False):
                continue
            probing = account.purse >= account.ask_seconds
            account.decisions["probed" if probing else "rested: right too seldom for its cost"] += 1
            if probing:
                account.purse -= account.ask_seconds
                search.consult([account], [Pick(-1.0, served, (), "")])

    def _probe_rows(self, search: Search, context: float) -> None:
        """Plain passes say nothing of what rows cost, so a long run of them is broken by a wider one."""
        batch = len(search.requests)
        if len(search.picks) > batch:
            self._row_purse = min(0, self._row_purse)
            return
        self._row_purse += _ROW_PROBING_SHARE * (1 + self._nap.length)
        price = self._costs.seconds(batch + 2, context, batch) / self._plain_seconds - 1
        if self._row_purse > min(max(price, 0.1), 0.5):
            search.select(self._tables, at_least=batch + 2)
            self._row_purse -= max(price, 0.1) * (len(search.picks) > batch)

    def _needs_a_plain_timing(self, search: Search, context: float) -> bool:
        """While it is in doubt whether drafts beat plain passes at all, some passes must be plain to tell."""
        rows, batch = len(search.picks), len(search.requests)
        if rows == batch or self._drafted_since_plain < _DRAFTS_PER_PLAIN_TIMING:
            return False
        # The doubt counts for more the longer that no plain pass has been seen, since its estimate may be wrong too.
        doubt = self._costs.doubt_of_rows(rows, context, batch) * (1 + self._drafted_since_plain / 8)
        dearest = self._costs.seconds(rows, context, batch) / self._plain_seconds + doubt
        return sum(pick.chance for pick in search.picks) / batch < dearest

    def _learn(self, outcome: Outcome, row_price: float) -> None:
        if (notes := self._notes.get(outcome.subject)) is None:
            return
        notes.steps += 1
        said = outcome.said
        for depth, token in enumerate(said):
            if not (spot := notes.spots.get(tuple(said[:depth]))) or not spot.asked or spot.forced:
                continue
            if spot.estimate:
                self._calibration.learn(spot.estimate, token, notes.trust)
            if spot.from_tables and spot.from_tables is not spot.estimate:
                self._calibration.learn(spot.from_tables, token, {})
            found = False
            for account in spot.asked:
                if account.costs and _offers(spot.from_tables, token, row_price):
                    continue
                guesses = spot.evidence.get(account.name)
                has_it = guesses is not None and token in guesses.tokens
                right = guesses is not None and token == guesses.tokens[0]
                if account.costs or not found:
                    account.record(right or (has_it and _offers(spot.estimate, token, row_price)), self._plain_seconds)
                found = found or right


def _offers(estimate: Estimate | None, token: int, row_price: float) -> bool:
    """Whether the token was likely enough to be given a row, even some way down a tree."""
    return estimate is not None and any(t == token and c > max(0.15, 2 * row_price) for c, t, _ in estimate.candidates)
