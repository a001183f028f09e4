"""A decision head's run. The drafter stays as it is, and the head is small enough to fit in seconds.

`specdec++` and `disco` predict whether a guess will be accepted, `adaeagle` how long a chain should be, and `judge`
whether a token keeps the answer right.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from forerun.errors import ForerunError
from forerun.files import read_json_object
from forerun.models.drafters import decision
from forerun.models.drafters.record import FILE as RECORD
from forerun.stored import Arrays
from forerun.training import judging
from forerun.training.answers import Answerer, mostly_greedy
from forerun.training.examples import DecisionData, Shards
from forerun.training.report import Point, Summary
from forerun.training.session import Session
from forerun.training.sources import given_source
from forerun.training.watching import watched

_COLLECTING_SHARE = 0.9  # of the time
_WIDTH = 64
_BLOCKS = {"specdec++": 2, "disco": 1, "adaeagle": 3, "judge": 0}  # with none, the head is linear
_STEPS = 1000
_BATCH_ROWS = 512
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_EVALUATIONS = 20
_FIXED_WEIGHTS = ("mean", "scale")  # they standardise the features
_TOO_SHORT_PENALTY = 2  # a chain that is too short costs a pass, and one that is too long only a row


class DecisionRun:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._kind = session.plan.architecture
        if session.accelerator.num_processes > 1:
            raise ForerunError(f"{self._kind} is too small to share between processes: start one")
        self._pairs = judging.load_pairs(session.plan) if self._kind == "judge" else []
        if self._kind in ("judge", "adaeagle"):
            session.models.loader.check_shows_states()
        given_source(session.models)  # a fault in the draft shows at once

    def run(self, end: float) -> Summary:
        session = self._session
        plan = session.plan
        if session.work.stage:  # a stopped run had written the head already
            return _written_summary(plan.out)
        if self._kind == "judge":  # it stores nothing, so after a stop it takes as long again
            until = session.work.stage_began + _COLLECTING_SHARE * end
            learned, held_out = judging.label_pairs(session, self._pairs, until)
        else:
            answerer = Answerer(session.prompts, partial(mostly_greedy, plan), partial(watched, self._kind))
            session.collect(DecisionData, "verdicts", answerer, _COLLECTING_SHARE * end, plan.answers)
            learned, held_out = session.split_held_out(Shards(session.work.folder, DecisionData))
        weights, points = fit(
            self._kind, learned, held_out or learned, plan.steps or _STEPS, plan.learning_rate, plan.seed
        )
        summary = Summary(
            answers=len(learned),
            tokens=sum(len(data.labels) for data in learned),
            steps=points[-1].step,
            parameters=sum(array.size for array in weights.values()),
            points=points,
        )
        session.work.stage_began = session.work.seconds
        session.save_progress()
        decision.STORED.write(plan.out / decision.FILE, {}, weights)
        session.record(drafter=self._drafter_from(plan.out), training=asdict(summary)).write(plan.out)
        session.work.stage = 1
        session.save_progress()
        return summary

    def _drafter_from(self, folder: Path) -> str | None:
        """A local one is named by its path from the head, so that the two can be moved together."""
        name = self._session.models.named_draft.drafter_name
        if not isinstance(name, str | os.PathLike):
            return None
        path = Path(name).expanduser()
        return f"./{os.path.relpath(path.resolve(), folder.resolve())}" if path.exists() else str(name)


def _written_summary(folder: Path) -> Summary:
    figures = read_json_object(folder / RECORD)["training"]
    return Summary(**figures | {"points": [Point(**point) for point in figures["points"]]})


def fit(
    kind: str,
    learned: Sequence[DecisionData],
    held_out: Sequence[DecisionData],
    steps: int,
    rate: float | None,
    seed: int,
) -> tuple[Arrays, list[Point]]:
    """Keeps the weights that did best on what is held out."""
    generator = torch.Generator().manual_seed(seed)
    features, labels = _joined(learned)
    held_out_features, held_out_labels = _joined(held_out)
    weights = _first_weights(kind, features, generator)
    trainable = [weight.requires_grad_() for name, weight in weights.items() if name not in _FIXED_WEIGHTS]
    optimiser = torch.optim.AdamW(trainable, rate or _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
    points: list[Point] = []
    best_loss = math.inf
    best_weights = Arrays()
    points_until_best: list[Point] = []
    for step in range(1, steps + 1):
        rows = torch.randint(len(labels), (_BATCH_ROWS,), generator=generator)
        loss = loss_of(kind, decision.decide(weights, features[rows], functional.silu), labels[rows])
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        if step % math.ceil(steps / _EVALUATIONS) and step < steps:
            continue
        with torch.no_grad():
            outputs = decision.decide(weights, held_out_features, functional.silu)
            held_out_loss = float(loss_of(kind, outputs, held_out_labels))
            points.append(Point(step, step * _BATCH_ROWS, float(loss), [_accuracy(kind, outputs, held_out_labels)]))
        if held_out_loss < best_loss or not best_weights:
            best_loss = held_out_loss
            best_weights = {name: weight.detach().numpy().copy() for name, weight in weights.items()}
            points_until_best = list(points)
    return best_weights, points_until_best


def loss_of(kind: str, outputs: Tensor, labels: Tensor) -> Tensor:
    if kind == "adaeagle":
        return torch.maximum(outputs - labels, _TOO_SHORT_PENALTY * (labels - outputs)).mean()
    weights = None
    if kind == "judge":  # faults are rare, and missing one is what costs
        share = labels.mean().clamp(0.01, 0.99)
        weights = torch.where(labels > 0, 0.5 / share, 0.5 / (1 - share))
    return functional.binary_cross_entropy_with_logits(outputs, labels, weights)


def _accuracy(kind: str, outputs: Tensor, labels: Tensor) -> float:
    """For a length, to within one. For a judge, the mean over sound tokens and faults."""
    right = (outputs - labels).abs() <= 1 if kind == "adaeagle" else (outputs > 0) == (labels > 0)
    groups = [right[labels > 0], right[labels == 0]] if kind == "judge" else [right]
    return float(np.mean([float(group.float().mean()) for group in groups if len(group)]))


def _first_weights(kind: str, features: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    inputs = features.shape[1]
    blocks = _BLOCKS[kind]
    scale = 1 / (features.std(0, correction=0) + 1e-3)
    if kind == "specdec++":  # the odds say more than any one dimension of the state
        scale[:-1] /= inputs**0.5
    width = _WIDTH if blocks else inputs
    weights = {
        "mean": features.mean(0),
        "scale": scale,
        "output.weight": torch.zeros(width),
        "output.bias": torch.zeros(1),
    }
    if blocks:
        input_size = (features * scale).std(0, correction=0).norm().clamp(min=1)
        weights["input.weight"] = torch.randn(width, inputs, generator=generator) / input_size
    for block in range(blocks):
        weights[f"blocks.{block}.weight"] = torch.randn(width, width, generator=generator) / width**0.5
        weights[f"blocks.{block}.bias"] = torch.zeros(width)
    return weights


def _joined(items: Sequence[DecisionData]) -> tuple[Tensor, Tensor]:
    features = np.concatenate([item.features for item in items])
    labels = np.concatenate([item.labels for item in items])
    return torch.from_numpy(features), torch.from_numpy(labels)
