"""A drafter's run: the target answers, the drafter learns, and with on-policy text they take turns."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property, partial
from typing import Literal, NamedTuple

import torch

from forerun.errors import ForerunError, UnavailableError
from forerun.models.model import Model
from forerun.training.answers import Answerer, sampled
from forerun.training.batches import BatchSampler
from forerun.training.examples import Example, Shards
from forerun.training.objective import Objective
from forerun.training.plan import STANDALONE
from forerun.training.report import Point, Summary
from forerun.training.rollouts import recorded_rollout
from forerun.training.session import Session
from forerun.training.students import standalone, starts
from forerun.training.students.base import Student
from forerun.training.trainer import Trainer, frozen_like

_ON_POLICY_CYCLES = 4
_ANSWERING_SHARE, _STANDALONE_ANSWERING_SHARE = 0.45, 0.3
_REFERENCE_SHARE = 0.4
_CHECKPOINT_SECONDS, _CHECKPOINT_RATIO = 30, 40  # between checkpoints: at least this, and this many times one's cost
_POINTS = 12
_GPU_BATCH_TOKENS = 4096
_FEW_STEPS = 10

log = logging.getLogger("forerun")


class Stage(NamedTuple):
    kind: Literal["answer", "reference", "learn"]
    cycle: int
    share: float  # of the time


class DrafterRun:
    def __init__(self, session: Session) -> None:
        self._session, self._plan = session, session.plan
        plan, named_draft, target = session.plan, session.models.named_draft, session.target
        self._cycles = 1 if plan.text == "target" else _ON_POLICY_CYCLES
        self._points: list[Point] = []
        self._trainer: Trainer | None = None
        self._tokens, self._taken = 0, (0, 0)  # how many examples of which cycle
        if plan.architecture == STANDALONE:
            self._base, self._layers = self._find_base()
            standalone.check_standalone(self._base, target, self._layers, plan.width, plan.exits)
            self._taps, self._window = list[int](), standalone.WINDOW
            self._can_draft_at_start = not (plan.width or self._layers)
        elif named_draft.name is None:
            _, network = starts.new_network(plan, target)
            self._taps, self._window = list(network.taps), starts.WINDOW
            self._can_draft_at_start = False
        else:
            if not named_draft.trained or named_draft.trained.network.kind != plan.architecture:
                raise ForerunError(
                    f"--draft is where training starts, and {named_draft.name} is no {plan.architecture}"
                )
            if plan.depth or plan.vocabulary or plan.layers or "fspad" in plan.objectives:
                raise ForerunError("--draft has its shape already: leave out --depth, --vocabulary, --layers and fspad")
            starts.check_can_learn(named_draft.trained)
            self._taps, self._window, self._can_draft_at_start = (
                list(named_draft.trained.network.taps),
                named_draft.trained.window,
                True,
            )
        if self._taps:
            session.models.loader.check_shows_states()

    def run(self, end: float) -> Summary:
        session, work, stages = self._session, self._session.work, self._stages()
        if not work.resumed:
            work.stage_began = session.agreed_seconds()
        for place, stage in list(enumerate(stages))[work.stage :]:
            share = stage.share / sum(later.share for later in stages[place:])  # so that all bear an overrun alike
            until = work.stage_began + share * (end - work.stage_began)
            if stage.kind == "answer":
                self._answer(stage.cycle, until)
            else:
                self._learn(stage, until)
            work.stage, work.stage_began = place + 1, session.agreed_seconds()
            session.save_progress()
        trainer = self._trainer or self._start("learn")
        learned, _ = self._examples
        parameters = sum(weight.numel() for weight in trainer.student.parameters())
        tokens = sum(example.roots for example in learned)
        summary = Summary(len(learned), tokens, trainer.steps, parameters, self._points)
        if session.is_main:
            if trainer.steps < _FEW_STEPS and not self._plan.steps:
                log.warning("There was time for %d steps only, which teach little: raise --minutes", trainer.steps)
            figures = {"objectives": self._plan.objectives, "text": self._plan.text, **asdict(summary)}
            trainer.student.save(self._plan.out, session.record(training=figures))
        return summary

    @cached_property
    def _examples(self) -> tuple[list[Example], list[Example]]:
        return self._session.split_held_out(Shards(self._session.work.folder, Example))

    def _stages(self) -> list[Stage]:
        answering = _STANDALONE_ANSWERING_SHARE if self._plan.architecture == STANDALONE else _ANSWERING_SHARE
        referring = _REFERENCE_SHARE * (1 - answering) * ("adaspec" in self._plan.objectives)
        stages = []
        for cycle in range(self._cycles):
            stages.append(Stage("answer", cycle, answering / self._cycles))
            stages += [Stage("reference", 0, referring)] if referring and not cycle else []
            stages.append(Stage("learn", cycle, (1 - answering - referring) / self._cycles))
        return stages

    def _find_base(self) -> tuple[Model, int | None]:
        """The model to start from, and how many of its layers to keep."""
        plan, named_draft, target = self._plan, self._session.models.named_draft, self._session.target
        if named_draft.name is not None:
            if not named_draft.names_a_model or plan.width:
                raise ForerunError(
                    "standalone starts from a model as --draft, or from nothing with --width: choose one"
                )
            return named_draft.model, plan.layers
        if plan.width or plan.layers:
            return target, plan.layers
        try:
            return named_draft.model, None
        except UnavailableError:
            return target, max(1, target.dimensions.layers // 4)

    def _answer(self, cycle: int, until: float) -> None:
        session, plan, folder = self._session, self._plan, None
        text = plan.text if cycle or self._can_draft_at_start else "target"
        if cycle:
            folder = session.work.folder.resolve() / "current"
            self._trainer = self._trainer or self._start("learn")
            if session.is_main:
                shutil.rmtree(folder, ignore_errors=True)
                self._trainer.student.save(folder, session.record())
            session.accelerator.wait_for_everyone()
        parts = partial(recorded_rollout, text, self._taps, self._window, plan.max_tokens)
        answers = plan.answers and max(2, plan.answers * (cycle + 1) // self._cycles)
        session.collect(
            Example, f"cycle{cycle}", Answerer(session.prompts, partial(sampled, plan), parts, folder), until, answers
        )
        vars(self).pop("_examples", None)
        assert self._examples  # with too little, the stage is not over

    def _start(self, kind: str) -> Trainer:
        """From the stage's checkpoint, if it has one."""
        session, plan = self._session, self._plan
        refers = kind == "learn" and "adaspec" in plan.objectives
        reference = self._start("reference").student if refers else None
        student = self._new_student()
        if plan.depth:
            student.rounds = plan.depth
        objective = Objective(student, plan.objectives, reference)
        trainer = Trainer(session.accelerator, objective, plan.learning_rate)
        path = session.work.folder / f"{kind}.safetensors"
        notes = trainer.restore(path) if path.exists() else {}
        self._points = [Point(**point) for point in notes.get("points", ())]
        self._tokens, self._taken = notes.get("tokens", 0), notes.get("dealt", (0, 0))
        return trainer

    def _new_student(self) -> Student:
        """The same one each time."""
        session, plan, models = self._session, self._plan, self._session.models
        like, examples = (
            frozen_like(session.accelerator),
            session.split_held_out(Shards(session.work.folder, Example, "cycle0"))[0],
        )
        torch.manual_seed(plan.seed)
        if plan.architecture == STANDALONE:
            return standalone.ModelStudent(
                self._base, session.target, like.device, self._layers, plan.width, plan.exits
            )
        models.load_target()  # its tables are needed
        if models.named_draft.trained is None:
            return starts.new_student(plan, session.target, models.loader, examples, like)
        return starts.continued_student(models.named_draft.trained, session.target, models.loader, like, examples)

    def _learn(self, stage: Stage, until: float) -> None:
        session, plan, work = self._session, self._plan, self._session.work
        trainer = (self._trainer if stage.kind == "learn" else None) or self._start(stage.kind)
        self._trainer = trainer if stage.kind == "learn" else None
        learned, held_out = self._examples
        batches = BatchSampler(
            learned, (plan.seed, stage.cycle), self._taken[1] if self._taken[0] == stage.cycle else 0
        )
        processes, cycles = session.accelerator.num_processes, self._cycles if stage.kind == "learn" else 1
        usual = _GPU_BATCH_TOKENS if session.accelerator.device.type == "cuda" else trainer.student.batch_tokens
        roots = plan.batch_tokens or usual * processes
        losses: list[float] = []
        before = session.agreed_seconds()
        if not self._points:
            self._add_point(trainer, held_out, losses)
        now = session.agreed_seconds()
        until -= min(now - before, (until - now) / 2)  # it is judged once more at the end
        if not batches.taken:
            work.stage_began = now
        if now >= until and not (trainer.steps or plan.steps):
            raise ForerunError("no time is left to learn: repeat the command with more --minutes, and it goes on")
        point_due, checkpoint_due = now + (until - now) * cycles / _POINTS, now + _CHECKPOINT_SECONDS
        while True:
            if plan.steps:
                progress = trainer.steps / plan.steps
            else:
                progress = (stage.cycle + (now - work.stage_began) / max(1e-3, until - work.stage_began)) / cycles
            if progress >= (stage.cycle + 1) / cycles and trainer.steps:
                break
            examples = batches.next_batch(roots, processes)
            losses.append(trainer.step(examples, progress))
            self._tokens, self._taken = self._tokens + sum(own.roots for own in examples), (stage.cycle, batches.taken)
            session.show(f"Learning: step {trainer.steps}, loss {losses[-1]:.3f}", now=False)
            if (now := session.agreed_seconds()) > point_due and not plan.steps:
                self._add_point(trainer, held_out, losses)
                spent = session.agreed_seconds() - now  # judging may take a twentieth of the time
                point_due = now + max(20 * spent, (until - work.stage_began) * cycles / _POINTS)
            elif plan.steps and trainer.steps % -(-plan.steps // _POINTS) == 0:
                self._add_point(trainer, held_out, losses)
            if now > checkpoint_due:
                self._save(trainer, stage)
                checkpoint_due = now + max(_CHECKPOINT_SECONDS, _CHECKPOINT_RATIO * (session.agreed_seconds() - now))
        if losses:
            self._add_point(trainer, held_out, losses)
        self._save(trainer, stage)

    def _add_point(self, trainer: Trainer, held_out: Sequence[Example], losses: list[float]) -> None:
        acceptance = [[], *trainer.evaluate(held_out)][-1]
        self._points.append(
            Point(trainer.steps, self._tokens, sum(losses) / len(losses) if losses else None, acceptance)
        )
        losses.clear()
        shares = " ".join(f"{share:.1%}" for share in acceptance) or "no answer yet"
        self._session.show(f"Held-out acceptance by depth, at step {trainer.steps}: {shares}")

    def _save(self, trainer: Trainer, stage: Stage) -> None:
        if self._session.is_main:
            notes = {"points": list(map(asdict, self._points)), "tokens": self._tokens, "dealt": self._taken}
            trainer.save(self._session.work.folder / f"{stage.kind}.safetensors", notes)
            self._session.save_progress()
        self._session.accelerator.wait_for_everyone()
