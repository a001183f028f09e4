"""Compares what the sources guessed in a step with the tokens that the target then gave."""

from forerun.drafting.base import Outcome
from forerun.planning.calibration import Calibration, Estimate
from forerun.planning.search import RequestState, Site

# A guess counts as offered if it would get a row even some way down a tree, where the path to it is uncertain too.
_LEAST_OFFERED_CHANCE = 0.15
_OFFERED_ROW_PRICES = 2


def learn_from_outcome(
    outcome: Outcome, state: RequestState, calibration: Calibration, row_price: float, plain_seconds: float
) -> None:
    """Updates the calibration, the request's state and the sources' hit rates, at each site on the accepted path."""
    state.steps += 1
    least_chance = max(_LEAST_OFFERED_CHANCE, _OFFERED_ROW_PRICES * row_price)
    output = outcome.said
    for depth, token in enumerate(output):
        site = state.sites.get(tuple(output[:depth]))
        if site is None or site.forced or not site.asked:
            continue
        if site.estimate:
            calibration.learn(site.estimate, token, state.corrections)
        if site.tables_estimate and site.tables_estimate is not site.estimate:
            # This trains the weights for the tables alone. The request's corrections have had their update.
            calibration.learn(site.tables_estimate, token, {})
        _record_hits(site, token, least_chance, plain_seconds)


def _record_hits(site: Site, token: int, least_chance: float, plain_seconds: float) -> None:
    """A source is judged only where it was needed.

    A table is needed if no source before it had the token first. A model is needed if the tables did not offer it.
    """
    found_earlier = False
    for stats in site.asked:
        if stats.is_model and _offers(site.tables_estimate, token, least_chance):
            continue
        guesses = site.evidence.get(stats.name)
        has_it_first = guesses is not None and token == guesses.tokens[0]
        if stats.is_model or not found_earlier:
            has_it = guesses is not None and token in guesses.tokens
            hit = has_it_first or (has_it and _offers(site.estimate, token, least_chance))
            stats.record_guess(hit, plain_seconds)
        found_earlier = found_earlier or has_it_first


def _offers(estimate: Estimate | None, token: int, least_chance: float) -> bool:
    if estimate is None:
        return False
    return any(candidate == token and chance > least_chance for chance, candidate, _ in estimate.candidates)
