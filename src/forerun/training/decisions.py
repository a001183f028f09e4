"""A decision head's run. The drafter stays as it is, and the head is small enough to fit in seconds."""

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

_COLLECTING_SHARE = 0.9
_WIDTH, _STEPS, _ROWS, _POINTS = 64, 1000, 512, 20
_BLOCKS = {"specdec++": 2, "disco": 1, "adaeagle": 3, "judge": 0}
_TOO_SHORT = 2  # a chain that is too short costs a pass, and one that is too long only a row


class DecisionRun:
    def __init__(self, session: Session) -> None:
        self._session, self._kind, models = session, session.plan.architecture, session.models
        if session.accelerator.num_processes > 1:
            raise ForerunError(f"{self._kind} is too small to share between processes: start one")
        self._pairs = judging.load_pairs(session.plan) if self._kind == "judge" else []
        if self._kind in ("judge", "adaeagle"):
            models.loader.check_shows_states()
        given_source(models)  # a fault in the draft shows at once

    def run(self, end: float) -> Summary:
        session, plan = self._session, self._session.plan
        if session.work.stage:
            return _written_summary(plan.out)
        if self._kind == "judge":  # it stores nothing, so it reads for as long again after a stop
            until = session.work.stage_began + _COLLECTING_SHARE * end
            learned, held_out = judging.read_pairs(session, self._pairs, until)
        else:
            answerer = Answerer(session.prompts, partial(mostly_greedy, plan), partial(watched, self._kind))
            session.collect(DecisionData, "verdicts", answerer, _COLLECTING_SHARE * end, plan.answers)
            learned, held_out = session.split_held_out(Shards(session.work.folder, DecisionData))
        weights, points = fit(
            self._kind, learned, held_out or learned, plan.steps or _STEPS, plan.learning_rate, plan.seed
        )
        size, tokens = sum(array.size for array in weights.values()), sum(len(own.labels) for own in learned)
        summary = Summary(len(learned), tokens, points[-1].step, size, points)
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
    (features, labels), judged = _joined(learned), _joined(held_out)
    weights = _first_weights(kind, features, generator)
    learning = [weight.requires_grad_() for name, weight in weights.items() if name not in ("mean", "scale")]
    optimiser = torch.optim.AdamW(learning, rate or 3e-3, weight_decay=0.1)
    best, kept, points = torch.inf, Arrays(), list[Point]()
    for step in range(1, steps + 1):
        rows = torch.randint(len(labels), (_ROWS,), generator=generator)
        loss = loss_of(kind, decision.decide(weights, features[rows], functional.silu), labels[rows])
        optimiser.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimiser.step()
        if step % -(-steps // _POINTS) == 0 or step == steps:
            with torch.no_grad():
                said = decision.decide(weights, judged[0], functional.silu)
                points.append(Point(step, step * _ROWS, float(loss), [_share_right(kind, said, judged[1])]))
                if (own := float(loss_of(kind, said, judged[1]))) < best or not kept:
                    best, reached = own, len(points)
                    kept = {name: weight.detach().numpy().copy() for name, weight in weights.items()}
    return kept, points[:reached]


def loss_of(kind: str, said: Tensor, labels: Tensor) -> Tensor:
    if kind == "adaeagle":
        return torch.maximum(said - labels, _TOO_SHORT * (labels - said)).mean()
    weights = None
    if kind == "judge":  # faults are rare, and missing one is what costs
        share = labels.mean().clamp(0.01, 0.99)
        weights = torch.where(labels > 0, 0.5 / share, 0.5 / (1 - share))
    return functional.binary_cross_entropy_with_logits(said, labels, weights)


def _share_right(kind: str, said: Tensor, labels: Tensor) -> float:
    """For a length, to within one. For a judge, the mean over sound tokens and faults."""
    right = (said - labels).abs() <= 1 if kind == "adaeagle" else (said > 0) == (labels > 0)
    groups = [right[labels > 0], right[labels == 0]] if kind == "judge" else [right]
    return float(np.mean([float(own.float().mean()) for own in groups if len(own)]))


def _first_weights(kind: str, features: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    inputs, blocks = features.shape[1], _BLOCKS[kind]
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
        weights["input.weight"] = torch.randn(width, inputs, generator=generator) / (features * scale).std(
            0, correction=0
        ).norm().clamp(min=1)
    for block in range(blocks):
        weights[f"blocks.{block}.weight"] = torch.randn(width, width, generator=generator) / width**0.5
        weights[f"blocks.{block}.bias"] = torch.zeros(width)
    return weights


def _joined(items: Sequence[DecisionData]) -> tuple[Tensor, Tensor]:
    features, labels = (torch.from_numpy(np.concatenate(column)) for column in zip(*items, strict=True))
    return features, labels
