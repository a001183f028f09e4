"""The text that the user expects, as in OpenAI's Predicted Outputs."""

from dataclasses import dataclass, field

from forerun.drafting.base import Guesses, Subject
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
        self._progress: dict[Subject, _Progress] = {}

    def serves(self, subject: Subject) -> bool:
        return subject.prediction is not None

    def look_up(self, subject: Subject, branch: Branch) -> Guesses:
        if subject.prediction is None:
            return Guesses()
        if (progress := self._progress.get(subject)) is None:
            progress = self._progress[subject] = _Progress(subject.prediction, subject.prompt_length)
        if progress.length < len(subject.tokens):
            root = progress.place(())
            for token in subject.tokens[progress.length :]:
                root = progress.tracker.advance(root, token)
            progress.length, progress.places = len(subject.tokens), {(): root}
        position, run, _, _ = progress.place(branch)
        if position >= len(expected := subject.prediction.prediction):
            return Guesses()
        if run == len(subject.tokens) + len(branch) - subject.prompt_length:
            run += 3  # it has been right from the start
        odds = 0.15 + 0.5 * min(run, 32) ** 1.3
        return Guesses([expected[position]], [odds / (1 + odds)])

    def finish(self, subject: Subject) -> None:
        self._progress.pop(subject, None)
