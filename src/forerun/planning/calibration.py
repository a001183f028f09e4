"""Turns the sources' own confidences into chances of acceptance."""

from collections.abc import Mapping
from math import exp, log
from typing import NamedTuple

from forerun.drafting.base import Guesses
from forerun.planning.priors import prior_weights

Evidence = Mapping[str, Guesses]
"""What each source that had a guess said about one node."""

_FAINTEST = 0.002
_SLOW_RATE = 0.01  # for the weights, which all requests share
# Trust in a source is tracked with its variance, so it moves fast at first and while a source keeps surprising.
_FIRST_DOUBT, _DOUBT_GAINED, _MOST_DOUBT = 0.2, 0.004, 2.0
_CARRIED = 0.7  # the share of one request's trust that the next starts with

Trust = dict[str, tuple[float, float]]
"""One request's correction to each source's score, and its variance."""


class Vote(NamedTuple):
    source: str
    log_prob: float
    log_complement: float
    agreed: bool  # its first choice is another source's too


class Estimate(NamedTuple):
    candidates: list[tuple[float, int, str]]  # chance, token and the source that was surest of it; best first
    evidence: Evidence
    weights: dict[str, list[float]]


class Calibration:
    """A softmax over a node's candidates and "none of these", learned online from what the target says.

    Each source that names a token adds to its score, by weights that depend on which other sources spoke.
    """

    def __init__(self) -> None:
        self._last_trust: Trust = {}
        self._weights: dict[tuple[bool, tuple[str, ...]], dict[str, list[float]]] = {}

    def first_trust(self) -> Trust:
        return {
            source: (_CARRIED * bias, max(doubt, _FIRST_DOUBT)) for source, (bias, doubt) in self._last_trust.items()
        }

    def carry_over(self, trust: Trust) -> None:
        self._last_trust.update(trust)

    def estimate(self, evidence: Evidence, greedy: bool, trust: Trust) -> Estimate:
        key = greedy, tuple(sorted(evidence))
        if (weights := self._weights.get(key)) is None:
            weights = self._weights[key] = prior_weights(*key)
        # The sum of each token's votes, without making them: few of the nodes that are estimated are learned from.
        scores: dict[int, float] = {}
        surest: dict[int, tuple[float, str]] = {}
        firsts = [guesses.tokens[0] for guesses in evidence.values()]
        for source, (tokens, chances, _) in evidence.items():
            base, chance_weight, doubt_weight, agreement = weights[source]
            base += trust.get(source, (0,))[0]
            constant = base + agreement * (firsts.count(tokens[0]) > 1)
            for token, chance in zip(tokens, chances, strict=True):
                if chance < _FAINTEST:
                    break
                score = constant + chance_weight * log(chance) + doubt_weight * log(1.01 - min(1, chance))
                if (known := surest.get(token)) is None or chance > known[0]:
                    surest[token] = chance, source
                scores[token], constant = score + scores[token] if known else score, base
        odds = [exp(min(score, 30)) for score in scores.values()]
        total = 1 + sum(odds)
        candidates = [(own / total, token, surest[token][1]) for own, token in zip(odds, scores, strict=True)]
        return Estimate(sorted(candidates, reverse=True), dict(evidence), weights)

    def learn(self, estimate: Estimate, said: int, trust: Trust) -> None:
        errors, shares = dict.fromkeys(estimate.weights, 0.0), dict.fromkeys(estimate.weights, 0.0)
        votes = collect_votes(estimate.evidence)
        for chance, token, _ in estimate.candidates:
            error = (token == said) - chance
            for source, log_prob, log_complement, agreed in votes[token]:
                errors[source] += error
                shares[source] += chance
                weights, step = estimate.weights[source], _SLOW_RATE * error
                weights[0] += 3 * step
                weights[1] += step * log_prob / 2
                weights[2] += step * log_complement / 2
                weights[3] += step * agreed
        for source, error in errors.items():
            bias, doubt = trust.get(source, (0, _FIRST_DOUBT))
            doubt = 1 / (1 / doubt + shares[source] * (1 - shares[source]))
            trust[source] = bias + doubt * error, min(_MOST_DOUBT, doubt + _DOUBT_GAINED)


def collect_votes(evidence: Evidence) -> dict[int, list[Vote]]:
    firsts = [guesses.tokens[0] for guesses in evidence.values()]
    votes: dict[int, list[Vote]] = {}
    for source, (tokens, chances, _) in evidence.items():
        agreed = firsts.count(tokens[0]) > 1
        for token, chance in zip(tokens, chances, strict=True):
            if chance < _FAINTEST:
                break
            votes.setdefault(token, []).append(Vote(source, log(chance), log(1.01 - min(1, chance)), agreed))
            agreed = False
    return votes
