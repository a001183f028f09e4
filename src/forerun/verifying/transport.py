"""SpecTr's optimal transport plan (Sun et al., 2023), by linear programming on a truncated vocabulary."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from forerun.errors import check_integer
from forerun.sampling.distributions import residual
from forerun.sampling.rng import Rng
from forerun.tree import Probs
from forerun.verifying.linear_program import maximise
from forerun.verifying.ratio import Coupling, NodeRule
from forerun.verifying.rejection import Rejection

_REST_GAIN = 0.5  # a draft from the rest may yet be rejected, so the plan prefers any other


class Transport(NodeRule):
    """The plan sends each set of drafts to one of its members, as far as the target has room for them.

    Only the drafter's `vocabulary` likeliest tokens are told apart. The rest are one more class, whose first draft gets
    the ordinary test with whatever the plan has not used.
    """

    takes = ("ranked", "single", "independent")

    def __init__(self, vocabulary: int = 6) -> None:
        self._vocabulary = check_integer("vocabulary", vocabulary, 1, 10)

    def couple(self, target_probs: Probs, draft_probs: Probs, count: int, distinct: bool) -> Coupling:
        if count == 1:
            return Rejection().couple(target_probs, draft_probs, count, distinct)
        rest = min(self._vocabulary, len(draft_probs))  # the number of the last class
        head = np.argpartition(-draft_probs, rest - 1)[:rest]
        classes = {int(token): place for place, token in enumerate(head)}
        tail = draft_probs.copy()
        tail[head] = 0
        chances = _chances_of_sets(np.append(draft_probs[head], tail.sum()), count)
        plan = _plan(chances, target_probs[head])
        rows = {drawn: row for row, drawn in enumerate(chances)}
        # This is the probability that the plan selects each token.
        offered = tail * (plan[:, rest].sum() / (tail.sum() or 1))
        offered[head] = plan[:, :rest].sum(axis=0)

        def choose(tokens: Sequence[int], rng: Rng) -> int:
            firsts = {classes.get(token, rest): token for token in reversed(tokens)}  # each class's first draft
            drawn = frozenset(firsts)
            flows = plan[rows[drawn]]
            if flows.any() and rng.flip(flows.sum() / chances[drawn]):
                token = firsts[rng.pick(flows)]
                if rng.flip(target_probs[token] / offered[token]):
                    return token
            return rng.pick(residual(target_probs, offered))

        return choose


def _chances_of_sets(probs: Probs, count: int) -> dict[frozenset[int], float]:
    """The probability of each set of classes that can turn up in `count` draws."""
    possible = [(kind, prob) for kind, prob in enumerate(probs.tolist()) if prob]
    chances = {frozenset[int](): 1.0}
    for _ in range(count):
        before = chances
        chances = defaultdict(float)
        for drawn, chance in before.items():
            for kind, prob in possible:
                chances[drawn | {kind}] += chance * prob
    return chances


def _plan(chances: dict[frozenset[int], float], room: Probs) -> Probs:
    """[sets, classes]: the probability that each set is drawn and gives each class. The last class is the rest."""
    supply = np.array(list(chances.values()))
    sets, kinds = np.array([(row, kind) for row, drawn in enumerate(chances) for kind in drawn]).T
    matrix = np.vstack([sets == np.arange(len(supply))[:, None], kinds == np.arange(len(room))[:, None]])
    gains = np.where(kinds < len(room), 1, _REST_GAIN)
    flows = maximise(gains, matrix.astype(float), np.concatenate([supply, room]))
    plan = np.zeros((len(supply), len(room) + 1))
    plan[sets, kinds] = flows
    used = plan.sum(axis=1)
    over = used > supply  # by the solver's tolerance, which must not become a bias
    plan[over] *= (supply[over] / used[over])[:, None]
    return plan
