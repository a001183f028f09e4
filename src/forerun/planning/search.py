"""One step's search: which nodes are worth a row, given what the sources have said so far."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.drafting.base import DraftQuery, DraftRequest, Guesses, roots
from forerun.planning.calibration import Calibration, Estimate, Trust
from forerun.planning.source_stats import SourceStats
from forerun.tree import Branch, DraftTree

GUESSES = 8
_OWN_RATE_WEIGHT = 0.9  # a little under 1, since the next step may not be so easy
_LEAST_CHANCE = 0.004  # a row always costs something here in Python


@dataclass(slots=True)
class Spot:
    """What is known of the token after one branch."""

    asked: list[SourceStats] = field(default_factory=list)
    evidence: dict[str, Guesses] = field(default_factory=dict)
    estimate: Estimate | None = None
    from_tables: Estimate | None = None  # before any model spoke
    forced: bool = False  # the grammar allows one token, so no source is asked

    @property
    def uncovered(self) -> float:
        return 1 - self.estimate.candidates[0][0] if self.estimate and self.estimate.candidates else 1


@dataclass(slots=True)
class Notes:
    """What the planner holds about one request."""

    trust: Trust
    spots: dict[Branch, Spot] = field(default_factory=dict)  # of this step
    steps: int = 0


class Pick(NamedTuple):
    cost: float  # minus the chance of reaching the node, so that a heap gives the likeliest first
    sequence: int
    branch: Branch
    origin: str

    @property
    def chance(self) -> float:
        return -self.cost


class Search:
    """Time is priced in tokens: `rate` is what a second would give if it were spent on decoding as usual."""

    def __init__(
        self,
        requests: Sequence[DraftRequest],
        notes: Sequence[Notes],
        calibration: Calibration,
        clock: Callable[[], float],
        row_prices: list[float],
        plain_seconds: float,
        rate: float,
        children: int | None = None,
    ) -> None:
        self.requests, self.notes, self.rate = requests, notes, rate
        self._calibration, self.clock, self._row_prices = calibration, clock, row_prices
        self._plain_seconds, self._children = plain_seconds, children
        self.picks: list[Pick] = []  # the roots, and then the chosen nodes from the likeliest down

    def row_price(self, rows: int) -> float:
        """Of one more row, in tokens."""
        return max(_LEAST_CHANCE, self.rate * self._row_prices[min(rows, len(self._row_prices) - 1)])

    def select(self, tables: Sequence[SourceStats], at_least: int = 0) -> None:
        """Chooses afresh, across the whole batch. Tables are asked about a node when it is chosen."""
        heap = [Pick(-1.0, sequence, (), "") for sequence in range(len(self.requests))]
        sizes, self.picks = [0] * len(heap), []
        floor = 0 if at_least else self.row_price(len(heap))
        expected, seconds = 0.0, self._plain_seconds
        while heap:
            pick = heapq.heappop(heap)
            cost, sequence, branch, origin = pick
            request = self.requests[sequence]
            rows = len(self.picks)
            if branch and rows >= len(self._row_prices):
                break
            price = self._row_prices[rows] if branch else 0
            # In an easy stretch this step's own rate is the one to beat: the next would get these tokens cheaply too.
            if (
                branch
                and rows >= at_least
                and -cost <= max(self.row_price(rows), _OWN_RATE_WEIGHT * price * expected / seconds)
            ):
                break
            if sizes[sequence] > request.node_limit:
                continue
            sizes[sequence] += 1
            self.picks.append(pick)
            expected, seconds = expected - cost, seconds + price
            if len(branch) == request.depth_limit:
                continue
            spot = self.site(pick)
            budget = -cost / self.rate
            unasked = (a for a in tables if not spot.forced and a not in spot.asked and a.source.serves(request))
            if worthwhile := [a for a in unasked if a.is_worth_asking(budget, a.name == origin)]:
                self.consult(worthwhile, [pick])
            for chance, token, origin in spot.estimate.candidates[: self._children] if spot.estimate else ():
                if -cost * chance <= floor:
                    break
                if token not in request.end_tokens:  # the pass gives it anyway, and nothing follows it
                    heapq.heappush(heap, Pick(cost * min(chance, 0.999), sequence, (*branch, token), origin))

    def site(self, pick: Pick) -> Spot:
        spots = self.notes[pick.sequence].spots
        if (spot := spots.get(pick.branch)) is None:
            spot = spots[pick.branch] = Spot()
            constraint = self.requests[pick.sequence].sampler.constraint
            if constraint and (token := constraint.forced(pick.branch)) is not None:
                spot.forced, spot.estimate = True, Estimate([(1.0, token, "grammar")], {}, {})
        return spot

    def consult(self, accounts: Sequence[SourceStats], picks: Sequence[Pick]) -> None:
        queries, spots = (
            [DraftQuery(self.requests[pick.sequence], pick.branch) for pick in picks],
            list(map(self.site, picks)),
        )
        for account in accounts:
            start = self.clock()
            for spot, guesses in zip(spots, account.source.guess(queries, GUESSES), strict=True):
                spot.asked.append(account)
                if guesses.tokens:
                    spot.evidence[account.name] = guesses
            account.seconds += self.clock() - start
            account.queries += len(queries)
        for pick, query, spot in zip(picks, queries, spots, strict=True):
            if spot.evidence and not spot.forced:
                trust = self.notes[pick.sequence].trust
                spot.estimate = self._calibration.estimate(spot.evidence, query.request.sampler.greedy, trust)
                if not any(account.costs for account in spot.asked):
                    spot.from_tables = spot.estimate

    def trees(self) -> list[DraftTree]:
        trees = roots(self.requests)
        for pick in self.picks[len(trees) :]:
            tree = trees[pick.sequence]
            tree.add(tree.branches.index(pick.branch[:-1]), pick.branch[-1], pick.chance, pick.origin)
        return trees
