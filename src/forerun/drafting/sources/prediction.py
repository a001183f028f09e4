"""The text that the user expects, as in OpenAI's Predicted Outputs."""

from dataclasses import dataclass, field

from forerun.drafting.base import DraftRequest, Guesses
from forerun.drafting.tables import TableSource
from forerun.drafting.tracking import Place, Tracker
from forerun.tree import Branch

# The odds that the prediction goes on being right are `_FIRST_ODDS + _RUN_ODDS * run**_RUN_POWER`.
# That is a chance of about one in eight just after a miss, and of three in four after four matches.
_FIRST_ODDS = 0.15
_RUN_ODDS = 0.5
_RUN_POWER = 1.3
_LONGEST_RUN = 32  # an edit can come at any point, so a longer run is no surer
_HEAD_START = 3  # a prediction that has been right from the start counts as having matched this many more


@dataclass
class _Progress:
    tracker: Tracker
    length: int  # of the text that the branches hang from
    places: dict[Branch, Place] = field(default_factory=lambda: {(): Place()})

    def place(self, branch: Branch) -> Place:
        if branch not in self.places:
            self.places[branch] = self.tracker.advance(self.place(branch[:-1]), branch[-1])
        return self.places[branch]

    def catch_up(self, tokens: list[int]) -> None:
        """Moves the root past the tokens that the request has gained, and forgets the old branches."""
        if self.length < len(tokens):
            root = self.places[()]
            for token in tokens[self.length :]:
                root = self.tracker.advance(root, token)
            self.places = {(): root}
            self.length = len(tokens)


class Prediction(TableSource):
    name = "prediction"
    occasional = True

    def __init__(self) -> None:
        self._progress: dict[DraftRequest, _Progress] = {}

    def serves(self, request: DraftRequest) -> bool:
        return request.prediction is not None

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        if request.prediction is None:
            return Guesses()
        progress = self._progress.get(request)
        if progress is None:
            progress = self._progress[request] = _Progress(request.prediction, request.prompt_length)
        progress.catch_up(request.tokens)
        position, run, _, _ = progress.place(branch)
        expected = request.prediction.prediction
        if position >= len(expected):
            return Guesses()
        generated = len(request.tokens) + len(branch) - request.prompt_length
        if run == generated:
            run += _HEAD_START
        odds = _FIRST_ODDS + _RUN_ODDS * min(run, _LONGEST_RUN) ** _RUN_POWER
        return Guesses([expected[position]], [odds / (1 + odds)])

    def finish(self, request: DraftRequest) -> None:
        self._progress.pop(request, None)
