"""Turns the sources' own confidences into probabilities of acceptance.

This is multinomial logistic regression, learned online from the target's tokens. Each source that names a token casts
a *vote* for it, which adds to the token's score:

    constant + a * log(chance) + b * log(1 - chance) + c * (its first choice is another source's too)

A softmax over the scores, with a score of 0 for "none of these", gives the probabilities. The four weights of a source
depend on which other sources had a guess and on whether decoding is greedy. All requests share them, and they move
slowly. Each request also has a *correction* to each source's constant, which moves fast.
"""

from collections.abc import Mapping
from math import exp, log
from typing import NamedTuple

from forerun.drafting.base import Guesses
from forerun.planning.priors import prior_weights

Evidence = Mapping[str, Guesses]
"""The guesses at one node, by the name of each source that had any."""

Corrections = dict[str, tuple[float, float]]
"""One request's correction to each source's constant, and the variance of that correction."""

_LEAST_CHANCE = 0.002  # a fainter guess casts no vote, since it would never get a row
_JUST_OVER_ONE = 1.01  # keeps log(1 - chance) finite for a source that is certain
_MOST_SCORE = 30  # keeps exp() finite

_LEARNING_RATE = 0.01
_CONSTANT_PACE = 3  # the constant learns faster than the weights of the logarithms, whose inputs are larger than 1
_LOGARITHM_PACE = 0.5

# A correction is tracked with its variance, as in a Kalman filter, so it moves fast at first and then settles.
_FIRST_VARIANCE = 0.2
_VARIANCE_DRIFT = 0.004  # added at each update, since the text keeps changing
_MOST_VARIANCE = 2.0
_NO_CORRECTION = (0.0, _FIRST_VARIANCE)
_CARRIED_SHARE = 0.7  # a request starts with this much of the last one's corrections


class Vote(NamedTuple):
    source: str
    log_prob: float
    log_complement: float  # log(1 - chance)
    agreed: bool  # this is its first choice, and another source's too


class Estimate(NamedTuple):
    candidates: list[tuple[float, int, str]]  # the chance, the token and the source that was surest of it; best first
    evidence: Evidence
    weights: dict[str, list[float]]  # the calibration's own lists, which `learn` updates in place


class Calibration:
    def __init__(self) -> None:
        self._last_corrections: Corrections = {}
        self._weights: dict[tuple[bool, tuple[str, ...]], dict[str, list[float]]] = {}

    def first_corrections(self) -> Corrections:
        """For a new request."""
        return {
            source: (_CARRIED_SHARE * correction, max(variance, _FIRST_VARIANCE))
            for source, (correction, variance) in self._last_corrections.items()
        }

    def carry_over(self, corrections: Corrections) -> None:
        """Keeps a finished request's corrections for the next to start from."""
        self._last_corrections.update(corrections)

    def estimate(self, evidence: Evidence, greedy: bool, corrections: Corrections) -> Estimate:
        """This runs at every node, so it adds up the votes without making the objects that `collect_votes` does."""
        key = (greedy, tuple(sorted(evidence)))
        weights = self._weights.get(key)
        if weights is None:
            weights = prior_weights(*key)
            self._weights[key] = weights

        scores: dict[int, float] = {}
        surest: dict[int, tuple[float, str]] = {}  # each token's highest chance, and the source that gave it
        first_choices = [guesses.tokens[0] for guesses in evidence.values()]
        for source, (tokens, chances, _) in evidence.items():
            constant, prob_weight, complement_weight, agreement_weight = weights[source]
            constant += corrections.get(source, _NO_CORRECTION)[0]
            offset = constant + agreement_weight if first_choices.count(tokens[0]) > 1 else constant
            for token, chance in zip(tokens, chances, strict=True):
                if chance < _LEAST_CHANCE:
                    break
                score = offset + prob_weight * log(chance) + complement_weight * log(_JUST_OVER_ONE - min(1, chance))
                offset = constant  # only the first choice can agree
                if token not in scores:
                    scores[token] = score
                    surest[token] = (chance, source)
                else:
                    scores[token] += score
                    if chance > surest[token][0]:
                        surest[token] = (chance, source)

        all_odds = [exp(min(score, _MOST_SCORE)) for score in scores.values()]
        total = 1 + sum(all_odds)
        candidates = [(odds / total, token, surest[token][1]) for odds, token in zip(all_odds, scores, strict=True)]
        candidates.sort(reverse=True)
        return Estimate(candidates, dict(evidence), weights)

    def learn(self, estimate: Estimate, true_token: int, corrections: Corrections) -> None:
        """Takes one gradient step on the shared weights, and updates `corrections` in place."""
        errors = dict.fromkeys(estimate.weights, 0.0)  # summed over the tokens that each source voted for
        masses = dict.fromkeys(estimate.weights, 0.0)  # the probability that was given to those tokens
        votes = collect_votes(estimate.evidence)
        for chance, token, _ in estimate.candidates:
            error = 1 - chance if token == true_token else -chance
            step = _LEARNING_RATE * error
            for source, log_prob, log_complement, agreed in votes[token]:
                errors[source] += error
                masses[source] += chance
                weights = estimate.weights[source]
                weights[0] += _CONSTANT_PACE * step
                weights[1] += _LOGARITHM_PACE * step * log_prob
                weights[2] += _LOGARITHM_PACE * step * log_complement
                if agreed:
                    weights[3] += step
        for source, error in errors.items():
            correction, variance = corrections.get(source, _NO_CORRECTION)
            information = masses[source] * (1 - masses[source])
            variance = 1 / (1 / variance + information)
            corrections[source] = (correction + variance * error, min(_MOST_VARIANCE, variance + _VARIANCE_DRIFT))


def collect_votes(evidence: Evidence) -> dict[int, list[Vote]]:
    """The votes for each token, which are the inputs of the regression."""
    first_choices = [guesses.tokens[0] for guesses in evidence.values()]
    votes: dict[int, list[Vote]] = {}
    for source, (tokens, chances, _) in evidence.items():
        agreed = first_choices.count(tokens[0]) > 1
        for token, chance in zip(tokens, chances, strict=True):
            if chance < _LEAST_CHANCE:
                break
            vote = Vote(source, log(chance), log(_JUST_OVER_ONE - min(1, chance)), agreed)
            votes.setdefault(token, []).append(vote)
            agreed = False  # only the first choice can agree
    return votes
