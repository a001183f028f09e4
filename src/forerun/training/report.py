"""How a run ends: a race on held-out prompts, a page of charts, and a model card."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from forerun.bench import charts
from forerun.bench.groups import make_race_groups
from forerun.bench.page import write_page
from forerun.bench.prompts import Question
from forerun.bench.quality import QualityScorer
from forerun.bench.race import ALL_TASKS, Measurement, run_race, score
from forerun.bench.report import Report, describe_setup
from forerun.bench.tables import QUALITY_COLUMNS, SCORE_COLUMNS, quality_cells, score_cells
from forerun.engine.store import ModelStore
from forerun.errors import EngineError, ForerunError
from forerun.files import atomic_writer
from forerun.recipes.recipe import Recipe
from forerun.sampling.options import Sampling
from forerun.training.plan import Plan

PAGE = "training.html"


@dataclass(frozen=True)
class Point:
    step: int
    tokens: int  # seen so far, with repeats
    loss: float | None  # since the last point
    acceptance: list[float]  # on held-out answers, by depth. For a head, how often it was right


@dataclass(frozen=True)
class Summary:
    answers: int
    tokens: int
    steps: int
    parameters: int
    points: list[Point]


def race(
    models: ModelStore,
    recipes: Sequence[Recipe],
    questions: Sequence[Question],
    max_tokens: int,
    has_time: Callable[[], bool],
    keys: Mapping[str, int] | None = None,
) -> Report:
    """Greedy, for as many of the questions as there is time. With `keys` to them, the answers are marked."""
    (decoders,), sampling = make_race_groups(models, recipes), Sampling(temperature=0, max_tokens=max_tokens)
    measurements, scorer = list[Measurement](), QualityScorer(keys or {})
    for number, question in enumerate(questions):
        try:
            measurements += run_race(
                decoders,
                [replace(question, task="held out")],
                sampling,
                lambda _: None,
                collect=scorer.collect,
                start=number,
            )
        except EngineError:
            raise
        except ForerunError:  # answering left it out too
            continue
        if keys:
            scorer.mark()
        if not has_time():
            break
    return Report(
        describe_setup(models, sampling),
        measurements,
        None,
        [],
        {},
        quality=scorer.qualities(measurements) if keys else [],
    )


def write_page_and_card(plan: Plan, summary: Summary, report: Report, recipe: str, is_a_head: bool) -> None:
    lead = [f"<p>{_facts(plan, summary)}</p>", *_charts(summary.points, is_a_head)]
    write_page(report, plan.out / PAGE, "Forerun training", lead)
    with atomic_writer(plan.out / "README.md") as file:
        file.write("\n".join([*_card(plan, summary, report, recipe, is_a_head), ""]).encode(errors="replace"))


def _facts(plan: Plan, summary: Summary) -> str:
    objectives = f", with {' and '.join(plan.objectives)}" if plan.objectives else ""
    return (
        f"{plan.architecture}, of {summary.parameters:,} parameters, trained for {summary.steps:,} steps on "
        f"{summary.tokens:,} tokens from {summary.answers:,} answers{objectives}."
    )


def _charts(points: Sequence[Point], is_a_head: bool) -> Iterator[str]:
    losses = [charts.Point(point.step, point.loss) for point in points if point.loss and point.loss > 0]
    if losses:
        yield charts.curves("Loss", {"on what it learns from": losses}, "steps", "loss")
    series: dict[str, list[charts.Point]] = {}
    for point in points:
        for depth, share in enumerate(point.acceptance, 1):
            series.setdefault("held out" if is_a_head else f"depth {depth}", []).append(
                charts.Point(point.step, 100 * share)
            )
    if any(point.y for own in series.values() for point in own) and points[-1].step:
        what = "Right decisions", "%"
        title, unit = (
            what if is_a_head else ("Held-out acceptance", "% of first guesses that are the target's likeliest")
        )
        yield charts.curves(title, series, "steps", unit)


def _card(plan: Plan, summary: Summary, report: Report, recipe: str, is_a_head: bool) -> Iterator[str]:
    name = report.setup.model
    is_on_the_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII)
    # A folder's name is the user's own, and a card is for sharing.
    target = name if is_on_the_hub else "TARGET"
    yield from ("---", *([f"base_model: {json.dumps(name)}"] if is_on_the_hub else ()), "tags: [speculative-decoding]")
    yield from ("---", "", f"# {plan.architecture} for {name if is_on_the_hub else 'a local model'}", "")
    yield f"{_facts(plan, summary)} It can repeat pieces of the prompts and answers that it learned from."
    yield from ("", "```sh", f"forerun chat --model {target} --draft THIS_FOLDER --speculate {recipe}", "```", "")
    if summary.points and summary.points[-1].acceptance:
        shares = ", ".join(f"{share:.1%}" for share in summary.points[-1].acceptance)
        what = "Right decisions" if is_a_head else "First guesses that are the target's likeliest token, by depth,"
        yield from (f"{what} on held-out prompts: {shares}.", "")
    yield from (f"Measured on held-out prompts: {replace(report.setup, model='the target')}.", "")
    if report.quality:
        yield from _table(QUALITY_COLUMNS, list(map(quality_cells, report.quality)))
    else:
        yield from _table(
            SCORE_COLUMNS[1:], [score_cells(row)[1:] for row in score(report.measurements) if row.task == ALL_TASKS]
        )
    yield from ("", f"The charts are in [{PAGE}]({PAGE}).")


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    return (f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows))
