"""A whole run, from the first prompt to the model card."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from forerun.bench.arithmetic import arithmetic_questions
from forerun.bench.report import Report
from forerun.cluster.shares import Cluster
from forerun.models.drafters.decision import KINDS as DECISIONS
from forerun.recipes.catalogue import NAMED
from forerun.recipes.named.defaults import AUTO_WITHOUT_RIVALS
from forerun.recipes.named.method import GIVEN, chain, part
from forerun.recipes.recipe import Recipe
from forerun.training.decisions import DecisionRun
from forerun.training.drafters import DrafterRun
from forerun.training.plan import STANDALONE, Plan
from forerun.training.report import Summary, race, write_page_and_card
from forerun.training.session import Session

_RACE_SHARE, _MOST_RACE_SECONDS = 0.08, 45
_JUDGE_RACE_SHARE = 0.6  # accuracy takes many answers to measure
_THRESHOLDS = (0.5, 0.9, 0.99)


def train(
    plan: Plan, options: dict[str, Any], started: float, show: Callable[[str], None], cluster: Cluster | None = None
) -> tuple[Summary, Report] | None:
    """`options` are those of an engine. Of several processes, only the main one gets a result."""
    session, kind = Session(plan, options, started, show, cluster), plan.architecture
    run = DecisionRun(session) if kind in DECISIONS else DrafterRun(session)
    racing = _JUDGE_RACE_SHARE * session.end if kind == "judge" else min(_MOST_RACE_SECONDS, _RACE_SHARE * session.end)
    with session.work.held() if session.is_main else nullcontext():
        session.accelerator.wait_for_everyone()
        if session.work.resumed:
            session.show("Going on with the unfinished run")
        summary = run.run(session.end - racing)
        del run
        session.accelerator.wait_for_everyone()
        session.accelerator.end_training()
        if not session.is_main:
            return None
        session.show("Measuring the speed-up on held-out prompts")
        recipe = "draft-model" if kind == STANDALONE else kind
        report = _measure(session, recipe, racing)
        write_page_and_card(plan, summary, report, recipe, kind in DECISIONS)
    return summary, report


def _measure(session: Session, recipe: str, seconds: float) -> Report:
    models, plan, began, measurements = session.models_to_measure(), session.plan, session.work.seconds, 0

    def has_time() -> bool:
        """For one more prompt."""
        nonlocal measurements
        measurements, spent = measurements + 1, session.work.seconds - began
        return spent * (1 + 1 / measurements) < min(seconds, session.end - began)

    fixed = Recipe(name="chain of 6", drafter=chain(GIVEN, 6))
    if recipe == "judge":
        problems = arithmetic_questions(200)
        judges = [
            replace(NAMED["judge"], name=f"judge at {at}", verifier=part("judge", threshold=at)) for at in _THRESHOLDS
        ]
        keys = {question.id: answer for question, answer in problems.items()}
        return race(models, [fixed, *judges], list(problems), min(160, plan.max_tokens), has_time, keys)
    recipes = [
        *([fixed] if recipe in DECISIONS else ()),
        NAMED[recipe],
        *([] if recipe == "adaeagle" else [Recipe(name="auto, it alone", drafter=AUTO_WITHOUT_RIVALS)]),
    ]
    return race(models, recipes, session.prompts.held_out, min(128, plan.max_tokens), has_time)
