"""What sources that stand in for another have in common."""

from forerun.drafting.base import Source


class Wrapper(Source):
    """Takes on the attributes of the source inside it, so that planners and verifiers treat the two alike."""

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.samples = source.samples
        self.reuses_draws = source.reuses_draws
        self.cost_hint = source.cost_hint
        self.prior_acceptance = source.prior_acceptance
        self.option_value = source.option_value
        self.goes_stepwise = source.goes_stepwise
        self.allows_trial = source.allows_trial
