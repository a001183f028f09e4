"""What each recipe's speed costs in faithfulness and in right answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from forerun.audit.fit import Fit
from forerun.bench.arithmetic import is_right
from forerun.bench.prompts import Question
from forerun.bench.race import ALL_TASKS, Measurement, score
from forerun.engine.decoder import Decoder
from forerun.engine.results import Output
from forerun.sampling.options import Sampling


@dataclass(frozen=True)
class Quality:
    recipe: str
    guarantee: str
    speed_up: float | None
    divergence: float
    divergence_error: float
    right: int | None
    answers: int


class QualityScorer:
    """Collects a race's answers, and marks them when the timing is over."""

    def __init__(self, answer_key: Mapping[str, int]) -> None:
        """`answer_key` has the right answers, by the questions' ids, if they are known."""
        self._answer_key = answer_key
        self._unmarked: dict[tuple[str, int], tuple[Decoder, Question, Sampling, Output]] = {}
        self._marks: dict[str, tuple[Fit, list[bool]]] = {}

    def collect(
        self, decoder: Decoder, plain: Decoder, number: int, question: Question, sampling: Sampling, output: Output
    ) -> None:
        self._unmarked[decoder.name, number] = plain, question, sampling, output

    def mark(self) -> None:
        """Takes a pass over each answer so far."""
        for (recipe, _), (plain, question, sampling, output) in self._unmarked.items():
            if recipe not in self._marks:
                self._marks[recipe] = Fit(plain), []
            fit, verdicts = self._marks[recipe]
            fit.add(question.prompt(plain.models.model.tokenizer), sampling, output.token_ids)
            verdicts.append(bool(self._answer_key) and is_right(output.text, self._answer_key[question.id]))
        self._unmarked = {}

    def qualities(self, measurements: Sequence[Measurement]) -> list[Quality]:
        self.mark()
        scores = {row.recipe: row for row in score(measurements) if row.task == ALL_TASKS}
        rows = []
        for recipe, (fit, verdicts) in self._marks.items():
            divergence, error = fit.divergence()
            right = sum(verdicts) if self._answer_key else None
            total = scores[recipe]
            rows.append(Quality(recipe, total.guarantee, total.speed_up, divergence, error, right, len(verdicts)))
        return rows
