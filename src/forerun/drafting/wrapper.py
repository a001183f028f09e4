"""What sources that stand in for another have in common."""

from forerun.drafting.base import Source


class Wrapper(Source):
    """To a planner and a verifier it is the source inside it."""

    def __init__(self, source: Source) -> None:
        self.name, self.cost_hint, self.prior_acceptance = source.name, source.cost_hint, source.prior_acceptance
        self.option_value, self.allows_trial, self.goes_stepwise = (
            source.option_value,
            source.allows_trial,
            source.goes_stepwise,
        )
        self.samples, self.reuses_draws = source.samples, source.reuses_draws
