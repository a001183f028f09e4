"""The text that the user expects, as in OpenAI's Predicted Outputs."""

from dataclasses import dataclass, field

from forerun.drafting.base import DraftRequest, Guesses
from forerun.drafting.tables import TableSource
from forerun.drafting.tracking import Place, Tracker
from forerun.tree import Branch


@dataclass
class _Progress:
    tracker: Tracker
    length: int
    places: dict[Branch, Place] = field(default_factory=lambda: {(): Place()})

    def place(self, branch: Branch) -> Place:
        if branch not in self.places:
            self.places[branch] = self.tracker.advance(self.place(branch[:-1]), branch[-1])
        return self.places[branch]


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
        if (progress := self._progress.get(request)) is None:
            progress = self._progress[request] = _Progress(request.prediction, request.prompt_length)
        if progress.length < len(request.tokens):
            root = progress.place(())
            for token in request.tokens[progress.length :]:
                root = progress.tracker.advance(root, token)
            progress.length, progress.places = len(request.tokens), {(): root}
        position, run, _, _ = progress.place(branch)
        if position >= len(expected := request.prediction.prediction):
            return Guesses()
        if run == len(request.tokens) + len(branch) - request.prompt_length:
            run += 3  # it has been right from the start
        odds = 0.15 + 0.5 * min(run, 32) ** 1.3
        return Guesses([expected[position]], [odds / (1 + odds)])

    def finish(self, request: DraftRequest) -> None:
        self._progress.pop(request, None)
