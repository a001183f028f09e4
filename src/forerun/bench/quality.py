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
    """Collects a race's answers, and judges them when the timing is over."""

    def __init__(self, keys: Mapping[str, int]) -> None:
        """`keys` has the right answers, by the questions' ids, if they are known."""
        self._keys = keys
        self._unmarked: dict[tuple[str, int], tuple[Decoder, Question, Sampling, Output]] = {}
        self._marks: dict[str, tuple[Fit, list[bool]]] = {}

    def collect(
        self, decoder: Decoder, plain: Decoder, number: int, question: Question, sampling: Sampling, output: Output
    ) -> None:
        self._unmarked[decoder.name, number] = plain, question, sampling, output

    def mark(self) -> None:
        """Takes a pass over each answer so far."""
        for (recipe, _), (plain, question, sampling, output) in self._unmarked.items():
            fit, verdicts = self._marks.get(recipe) or self._marks.setdefault(recipe, (Fit(plain), []))
            fit.add(question.prompt(plain.models.model.tokenizer), sampling, output.token_ids)
            verdicts.append(bool(self._keys) and is_right(output.text, self._keys[question.id]))
        self._unmarked = {}

    def qualities(self, measurements: Sequence[Measurement]) -> list[Quality]:
        self.mark()
        scores = {row.recipe: row for row in score(measurements) if row.task == ALL_TASKS}
        return [
            Quality(
                recipe,
                scores[recipe].guarantee,
                scores[recipe].speed_up,
                *fit.divergence(),
                sum(verdicts) if self._keys else None,
                len(verdicts),
            )
            for recipe, (fit, verdicts) in self._marks.items()
        ]
