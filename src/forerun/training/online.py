"""Trains the drafter on a server's own answers while it is idle (after Online SD; Liu et al., 2024)."""

import logging
import tempfile
import zlib
from collections import OrderedDict, deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from forerun.backends.choice import TENSOR_PARALLEL
from forerun.drafting.base import DraftRequest
from forerun.drafting.sources.draft_model import DraftModel
from forerun.drafting.trained.personal import Personal
from forerun.drafting.trained.source import Trained
from forerun.engine.decoder import make_decoders
from forerun.engine.store import ModelStore
from forerun.errors import ForerunError
from forerun.models.drafters.record import Record, Target
from forerun.recipes.build import build_source
from forerun.recipes.recipe import Recipe
from forerun.training.batches import BatchSampler
from forerun.training.examples import Example, size_of
from forerun.training.objective import Objective
from forerun.training.plan import STANDALONE
from forerun.training.recorder import Recorder
from forerun.training.students import standalone, starts
from forerun.training.students.base import Student
from forerun.training.trainer import Trainer, frozen_like, make_accelerator

BUFFER_BYTES = 2**28
MOST_OWNERS = 4  # with weights of their own
FRESH_TOKENS = 2000  # that start a round
_HELD_OUT_TOKENS = 200
_HELD_OUT_EVERY = 5
_LONGEST, _WINDOW = 256, 256
_PASSES = 3  # over as many tokens as are fresh
_STEP_TOKENS = 256  # a request that comes during a step waits for it
_MOST_JUDGED = 16

log = logging.getLogger("forerun")


@dataclass
class _ReplayBuffer:
    """One owner's answers, the newest last."""

    learned: deque[Example] = field(default_factory=deque)
    held_out: deque[Example] = field(default_factory=deque)
    fresh: int = 0


class Learner:
    """All of it runs on the loop's own thread, and `work_while_idle` only while there is no request."""

    def __init__(self, models: ModelStore, recipe: Recipe, across_owners: bool = False) -> None:
        self._across_owners, self._first = across_owners, models
        self._buffers: dict[str, _ReplayBuffer] = {}
        self._order: deque[tuple[str, deque[Example]]] = deque()  # where each example is, the oldest first
        self._bytes = 0
        self._weights: OrderedDict[str, tuple[ModelStore, tempfile.TemporaryDirectory[str]]] = OrderedDict()
        self._round: Iterator[None] | None = None
        if models.loader.name == TENSOR_PARALLEL:
            raise ForerunError("a split model cannot learn while serving: leave out --learn")
        if models.named_draft.head:
            raise ForerunError("a decision head would not follow a drafter that learns: give the drafter itself")
        if trained := models.named_draft.trained:
            starts.check_can_learn(trained)
        else:
            standalone.check_standalone(models.draft_model, models.model, None, None, ())
        taps = trained.network.taps if trained else ()
        around = {"part": Recorder, "taps": taps, "window": _WINDOW, "longest": _LONGEST, "keep": self._keep}
        drafter = {**around, "drafter": _personalised(recipe.drafter, "trained" if trained else "draft-model")}
        (self.decoder,) = make_decoders(models, [replace(recipe, drafter=drafter)])
        self._sources = [part for part in self.decoder.loop.drafter.walk() if isinstance(part, Personal)]
        if (
            recipe.target
            or not self._sources
            or not all(isinstance(own.common, Trained | DraftModel) for own in self._sources)
        ):
            raise ForerunError(f"the recipe {recipe.name} has no drafter that can learn: speculate with auto")
        self._accelerator = make_accelerator(models.loader.accelerator or "cpu")
        torch.set_num_threads(models.pool.threads)

    def work_while_idle(self) -> bool:
        """Does a small piece of work, and returns whether there may be more."""
        if self._round is None:
            if (owner := next((owner for owner, buffer in self._buffers.items() if _is_due(buffer)), None)) is None:
                return False
            self._round = self._one_round(owner)
        current, self._round = self._round, None  # a round that fails is dropped
        try:
            next(current)
            self._round = current
        except StopIteration:
            pass
        return True

    def models_of(self, owner: str) -> ModelStore:
        """With the weights that serve this owner now as the draft."""
        return self._weights[owner][0] if owner in self._weights else self._first

    def _keep(self, request: DraftRequest, example: Example) -> None:
        owner = "" if self._across_owners else request.owner
        buffer = self._buffers.setdefault(owner, _ReplayBuffer())
        # By its prompt, so that one that is asked again is not judged on what was learned from it.
        is_held_out = zlib.crc32(repr(request.tokens[: request.prompt_length]).encode()) % _HELD_OUT_EVERY == 0
        (pile := buffer.held_out if is_held_out else buffer.learned).append(example)
        buffer.fresh += 0 if is_held_out else example.roots
        self._order.append((owner, pile))
        self._bytes += size_of(example)
        while self._bytes > BUFFER_BYTES:
            owner, pile = self._order.popleft()
            self._bytes -= size_of(pile.popleft())
            if not (self._buffers[owner].learned or self._buffers[owner].held_out):
                del self._buffers[owner]

    def _one_round(self, owner: str) -> Iterator[None]:
        buffer = self._buffers[owner] = self._buffers.pop(owner)  # the others come first next time
        fresh, buffer.fresh = buffer.fresh, 0
        learned, held_out = _newest(buffer.learned, 4 * fresh), list(buffer.held_out)[-_MOST_JUDGED:]
        models = self.models_of(owner)
        trainer = Trainer(self._accelerator, Objective(self._student(models, learned), ()))
        try:
            before = yield from _judged(trainer, held_out)
            batches, seen, total = (
                BatchSampler(learned, (fresh,)),
                0,
                _PASSES * min(fresh, sum(own.roots for own in learned)),
            )
            while seen < total:
                trainer.step(examples := batches.next_batch(_STEP_TOKENS), seen / total)
                seen += sum(example.roots for example in examples)
                yield
            after = yield from _judged(trainer, held_out)
            if after > before:
                self._go_live(owner, trainer.student)
        finally:
            self._accelerator.free_memory()
        verdict = "so the new weights are in use" if after > before else "so the old weights stay"
        log.info(
            "Learned from %d tokens. Held-out acceptance went from %.1f%% to %.1f%%, %s",
            fresh,
            100 * before,
            100 * after,
            verdict,
        )

    def _student(self, models: ModelStore, examples: Sequence[Example]) -> Student:
        like = frozen_like(self._accelerator)
        if (trained := models.named_draft.trained) is None:
            return standalone.ModelStudent(models.draft_model, models.model, like.device)
        return starts.continued_student(trained, models.model, models.loader, like, examples)

    def _go_live(self, owner: str, student: Student) -> None:
        folder = tempfile.TemporaryDirectory(prefix="forerun-")
        student.save(Path(folder.name), Record(STANDALONE, Target.of(self._first.model)))
        models = self._first.with_draft(folder.name, lasting=False)
        renewed = [build_source(own.table, models) for own in self._sources]
        for source in renewed:
            source.start()
        self._weights[owner] = models, folder
        self._weights.move_to_end(owner)
        dropped = self._weights.popitem(last=False)[0] if len(self._weights) > MOST_OWNERS else None
        for personal, source in zip(self._sources, renewed, strict=True):
            if self._across_owners:
                personal.common = source
            else:
                personal.by_owner[owner] = source
            if dropped is not None:
                del personal.by_owner[dropped]


def _personalised(table: object, name: str) -> object:
    """The same recipe, with each source of this name inside a `Personal`."""
    if isinstance(table, list | tuple):
        return [_personalised(item, name) for item in table]
    if not isinstance(table, Mapping):
        return table
    if table.get("part") == name and "model" not in table:
        own = {key: table[key] for key in table.keys() - {"optional", "otherwise"}}
        return {"part": Personal, "source": own, "table": own}
    return {key: _personalised(value, name) for key, value in table.items()}


def _is_due(buffer: _ReplayBuffer) -> bool:
    enough_to_judge = sum(example.roots for example in buffer.held_out) >= _HELD_OUT_TOKENS
    return buffer.fresh >= FRESH_TOKENS and enough_to_judge and bool(buffer.learned)


def _newest(examples: Sequence[Example], tokens: int) -> list[Example]:
    chosen = []
    for example in reversed(examples):
        chosen.append(example)
        if (tokens := tokens - example.roots) <= 0:
            break
    return chosen


def _judged(trainer: Trainer, examples: Sequence[Example]) -> Generator[None, None, float]:
    """The mean over the depths."""
    shares = [0.0]
    for shares in trainer.evaluate(examples):  # noqa: B007 - the last is that of them all
        yield
    return sum(shares) / len(shares)
