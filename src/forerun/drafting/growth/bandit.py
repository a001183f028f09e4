"""BanditSpec (Hou et al., 2025): a bandit chooses the length of each step's chains. Its reward is tokens per second.

The paper scales its rules to the widest range that a reward can have. Lengths differ by a small share of that range,
so those rules explore for tens of thousands of steps. Here they are scaled to the spread of the rewards seen so far.
"""

import math
import random
from collections.abc import Sequence

from forerun.drafting.base import DraftRequest, Source, Step
from forerun.drafting.growth.chain import Chain
from forerun.errors import check_choice, check_integer
from forerun.tree import MOST_NODES, DraftTree

# The arms are first tried in turn, this often each. With fewer, a few rejections can shut the best arm out for long.
_FIRST_PULLS = 8
# Times EXP3's usual rate. In simulations of 1,000 steps, less explored too long and more settled too early.
_EXP3_PACE = 4


class _Rewards:
    """A running mean and variance, by Welford's method."""

    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self.squared_deviations = 0.0

    def add(self, reward: float) -> None:
        self.count += 1
        deviation = reward - self.mean
        self.mean += deviation / self.count
        self.squared_deviations += deviation * (reward - self.mean)

    @property
    def variance(self) -> float:
        return self.squared_deviations / max(1, self.count - 1)


class Ucb:
    """Pulls the arm with the highest upper confidence bound, whose width follows that arm's variance."""

    def __init__(self, arms: int) -> None:
        self._by_arm = [_Rewards() for _ in range(arms)]
        self._all = _Rewards()

    def choose(self) -> int:
        arms = len(self._by_arm)
        if self._all.count < _FIRST_PULLS * arms:
            return self._all.count % arms
        return max(range(arms), key=self._upper_bound)

    def reward(self, arm: int, reward: float) -> None:
        self._by_arm[arm].add(reward)
        self._all.add(reward)

    def _upper_bound(self, arm: int) -> float:
        rewards = self._by_arm[arm]
        # An arm's first rewards may all be equal, so its variance leans on that of all arms.
        squares = rewards.squared_deviations + _FIRST_PULLS * self._all.variance
        variance = squares / (rewards.count - 1 + _FIRST_PULLS)
        return rewards.mean + math.sqrt(variance * math.log(self._all.count) / rewards.count)


class Exp3:
    """Draws an arm by exponential weights, over rewards that are measured in standard deviations from their mean."""

    def __init__(self, arms: int) -> None:
        self._gains = [0.0] * arms
        self._all = _Rewards()
        self._random = random.Random(0)

    def choose(self) -> int:
        arms = len(self._gains)
        if self._all.count < _FIRST_PULLS * arms:
            return self._all.count % arms
        return self._random.choices(range(arms), self._probs())[0]

    def reward(self, arm: int, reward: float) -> None:
        # Adding the rate keeps one lucky pull of a rare arm from deciding everything.
        weight = 1 / (self._probs()[arm] + self._rate())
        self._all.add(reward)
        if self._all.variance:
            self._gains[arm] += weight * (reward - self._all.mean) / math.sqrt(self._all.variance)

    def _rate(self) -> float:
        arms = len(self._gains)
        return _EXP3_PACE * math.sqrt(math.log(arms) / (arms * (self._all.count + 1)))

    def _probs(self) -> list[float]:
        arms = len(self._gains)
        if self._all.count < _FIRST_PULLS * arms:
            return [1 / arms] * arms
        rate = self._rate()
        highest = max(self._gains)
        weights = [math.exp(rate * (gain - highest)) for gain in self._gains]
        return [weight / sum(weights) for weight in weights]


RULES: dict[str, type[Ucb | Exp3]] = {"ucb": Ucb, "exp3": Exp3}


class Bandit(Chain):
    """All requests of a step get one length, since they share its time.

    The best length falls as the batch grows, so batches of 1, 2 to 3, 4 to 7 and so on each have a bandit of their own.
    """

    learns = True

    def __init__(self, sources: list[Source], lengths: list[int], rule: str = "ucb") -> None:
        self._lengths = [check_integer("a length", length, 1, MOST_NODES) for length in lengths]
        super().__init__(sources, max(self._lengths))
        self._make_rule = RULES[check_choice("rule", rule, RULES)]
        self._by_batch_size: dict[int, Ucb | Exp3] = {}
        self._pulled: tuple[Ucb | Exp3, int] | None = None  # the rule and its arm, until the step is observed

    def fixed_plan(self) -> None:
        """Its length changes from step to step."""

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        size_class = len(requests).bit_length()
        if size_class not in self._by_batch_size:
            self._by_batch_size[size_class] = self._make_rule(len(self._lengths))
        rule = self._by_batch_size[size_class]
        arm = rule.choose()
        self._pulled = rule, arm
        self._length = self._lengths[arm]
        return super().propose(requests)

    def observe(self, step: Step) -> None:
        super().observe(step)
        if self._pulled and step.pass_seconds and step.outcomes:
            rule, arm = self._pulled
            tokens = sum(len(outcome.said) for outcome in step.outcomes)
            rule.reward(arm, tokens / (step.pass_seconds + step.draft_seconds))
        self._pulled = None
