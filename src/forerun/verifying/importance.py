"""The two-step multi-draft rule (Khisti et al., 2024): select one draft, and give it the ordinary test."""

from collections.abc import Sequence

import numpy as np

from forerun.errors import check_integer
from forerun.sampling.rng import Rng
from forerun.tree import Draws, Probs
from forerun.verifying.linear_program import maximise
from forerun.verifying.ratio import Coupling, NodeRule
from forerun.verifying.rejection import reject_in_turn


class Importance(NodeRule):
    """The drafts meet in turn, and the winner so far stays on. Each round is weighted towards target_probs."""

    takes = ("ranked", "single", "independent")

    def __init__(self, free: int = 5) -> None:
        self._free = check_integer("free", free, 1, 32)

    def couple(self, target_probs: Probs, draft_probs: Probs, count: int, distinct: bool) -> Coupling:
        rounds = []
        winner_probs = draft_probs
        for _ in range(count - 1):
            rounds.append(_Round(target_probs, winner_probs, draft_probs, self._free))
            winner_probs = rounds[-1].winner_probs

        def choose(tokens: Sequence[int], rng: Rng) -> int:
            winner = tokens[0]
            for challenger, each in zip(tokens[1:], rounds, strict=True):
                if not rng.flip(each.chance_of_staying(winner, challenger)):
                    winner = challenger
            return reject_in_turn(target_probs, Draws(winner_probs, [winner]), rng)

        return choose


class _Round:
    """The token that the target lacks more wins. Among the first `free`, a linear program sets the odds."""

    def __init__(self, target_probs: Probs, holder_probs: Probs, challenger_probs: Probs, free: int) -> None:
        possible = np.flatnonzero(challenger_probs)
        order = possible[np.argsort((holder_probs * challenger_probs - target_probs)[possible])]
        self._ranks = np.zeros(len(target_probs), int)
        self._ranks[order] = np.arange(len(order))
        holder = holder_probs[order]
        challenger = challenger_probs[order]
        free = min(free, len(order))
        beaten = np.maximum(np.arange(len(order)) + 1, free)  # each wins outright against the ranks from here on
        wins = holder * challenger + holder * _sums_from(challenger)[beaten] + challenger * _sums_from(holder)[beaten]
        meetings = np.outer(holder[:free], challenger[:free]) * (1 - np.eye(free))
        self._staying = _best_odds(target_probs[order[:free]], wins[:free], meetings)
        wins[:free] += (meetings * self._staying).sum(axis=1) + (meetings * (1 - self._staying)).sum(axis=0)
        self.winner_probs = np.zeros(len(target_probs))
        self.winner_probs[order] = wins

    def chance_of_staying(self, holder: int, challenger: int) -> float:
        holder_rank = self._ranks[holder]
        challenger_rank = self._ranks[challenger]
        if max(holder_rank, challenger_rank) < len(self._staying):
            return float(self._staying[holder_rank, challenger_rank])
        return 1.0 if holder_rank < challenger_rank else 0.0


def _sums_from(probs: Probs) -> Probs:
    """Item n is the sum of `probs[n:]`. There is one more item than in `probs`."""
    return np.append(np.cumsum(probs[::-1])[::-1], 0)


def _best_odds(target_probs: Probs, wins: Probs, meetings: Probs) -> Probs:
    """The unknowns are each meeting's odds, and how much of each token is accepted, which is what is maximised."""
    size = len(wins)
    same = np.eye(size)
    gained = (same[:, :, None] - same[:, None, :]) * meetings  # [token, holder, challenger]
    matrix = np.block([[-gained.reshape(size, -1), same], [np.zeros((size, size**2)), same]])
    limits = np.concatenate([wins + meetings.sum(axis=0), target_probs])
    gains = np.repeat([0.0, 1.0], [size**2, size])
    odds = maximise(gains, matrix, limits)[: size**2]
    return odds.reshape(size, size)
