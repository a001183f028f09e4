"""What every kind of run has: the target, the prompts, the clock, and the stage in which the target answers."""

import ctypes
import gc
import math
import resource
import shutil
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import asdict
from functools import cached_property
from itertools import count, filterfalse, islice, takewhile
from typing import Any

import torch

from forerun.backends.choice import TENSOR_PARALLEL
from forerun.cluster.shares import Cluster
from forerun.engine.settings import digest, draft_digest, model_settings
from forerun.engine.store import ModelStore
from forerun.errors import ForerunError
from forerun.machine import default_threads, format_size
from forerun.models.drafters.record import Record, Target
from forerun.models.identity import files_identity
from forerun.training.answers import Answer, Answerer, Deadline, Prompts, open_models
from forerun.training.examples import DecisionData, Example, Shards, ShardWriter, size_of
from forerun.training.plan import Plan
from forerun.training.trainer import make_accelerator
from forerun.training.work import Work

_MOST_DISK = 30 * 10**9
_PROGRESS_SECONDS = 10
# When a run goes on. The prompts count by their content, wherever the file is.
_FREE_TO_CHANGE = ("out", "minutes", "disk", "learning_rate", "batch_tokens", "prompts", "columns")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Session:
    def __init__(
        self, plan: Plan, options: dict[str, Any], started: float, show: Callable[[str], None], cluster: Cluster | None
    ) -> None:
        """`options` are those of an engine."""
        if options["backend"] == TENSOR_PARALLEL:
            raise ForerunError("each process of a training run holds the whole target: leave --backend out")
        self.plan, self._show, self._due = plan, show, 0.0
        settings = {name: value for name, value in asdict(plan).items() if name not in _FREE_TO_CHANGE}
        if plan.architecture != "judge":  # a fault in the file shows before anything loads
            settings["file_of_prompts"] = self.prompts.checksum
        version1_settings = settings | {"prompts": plan.prompts, "model": options["model"], "draft": options["draft"]}
        self.work = Work(plan.out, started)
        self.accelerator = accelerator = make_accelerator(options["device"])
        if cluster and accelerator.num_processes > 1:
            raise ForerunError("--ray is driven by one process: start one, or leave --ray out")
        self._cluster = cluster
        if options["device"] == "auto" and accelerator.device.type == "cuda" and options["backend"] != "native":
            options = options | {"device": str(accelerator.device)}
        threads = options["threads"] or max(1, default_threads() // accelerator.num_processes)
        self._options: dict[str, Any] = options | {"threads": threads}
        self.models = open_models(self._options)
        settings |= model_settings(self.models) | {"draft": draft_digest(self.models.named_draft)}
        if plan.architecture == "judge" and plan.prompts:
            settings["file_of_prompts"] = digest([files_identity([plan.prompts]), asdict(plan.columns)])
        self.work.use_settings(settings, version1_settings)
        torch.set_num_threads(threads)
        _keep_freed_memory()
        _allow_many_files()
        self.target = self.models.model
        if self.target.traits.has_encoder:
            raise ForerunError(f"{self.target.name} has an encoder, and only a decoder can be trained for")

    @cached_property
    def prompts(self) -> Prompts:
        return Prompts(self.plan)

    @property
    def is_main(self) -> bool:
        return bool(self.accelerator.is_main_process)

    @property
    def end(self) -> float:
        return self.plan.minutes * 60

    def agreed_seconds(self) -> float:
        """The main process's clock, so that all take the same turns."""
        own = torch.tensor(self.work.seconds * self.is_main, device=self.accelerator.device)
        return float(self.accelerator.reduce(own, "sum"))

    def show(self, text: str, now: bool = True) -> None:
        """Unless `now`, only if the last line has stood for a while."""
        if self.is_main and (now or self.work.seconds > self._due):
            self._due = self.work.seconds + _PROGRESS_SECONDS
            self._show("{:3}:{:02}  {}".format(*divmod(round(self.work.seconds), 60), text))

    def save_progress(self) -> None:
        if self.is_main or not self.work.is_saved:
            self.work.save()

    def record(self, **fields: Any) -> Record:
        return Record(self.plan.architecture, Target.of(self.target), **fields)

    def models_to_measure(self) -> ModelStore:
        """As the user will load them, with the result as the draft."""
        del self.models
        self.accelerator.free_memory()
        gc.collect()
        torch.cuda.empty_cache()
        return ModelStore(**{**self._options, "draft": self.plan.out})

    def collect(
        self, kind: type[Example] | type[DecisionData], stem: str, answerer: Answerer, until: float, answers: int | None
    ) -> None:
        """Adds shards until that time, or until there are that many answers. Each process takes its share."""
        accelerator, work, processes = self.accelerator, self.work, self.accelerator.num_processes
        done = {number for number, _ in Shards(work.folder, kind).items}  # type: ignore[type-var]
        stored, began, tokens, until = work.shard_bytes(), work.seconds, 0, math.inf if answers else until
        most = self.plan.disk or min(_MOST_DISK, (shutil.disk_usage(work.folder).free + stored) // 2)
        accelerator.wait_for_everyone()
        writer = ShardWriter(work.folder, f"{stem}-{accelerator.process_index}", self.save_progress)
        own = islice(count(), accelerator.process_index, answers, processes)
        numbers = filterfalse(done.__contains__, own)
        deadline = Deadline(lambda: work.seconds > until, len(Shards(work.folder, kind, stem).items))  # type: ignore[type-var]

        def keep(answer: Answer) -> None:
            nonlocal stored, tokens
            writer.add(answer.number, answer.item)
            deadline.answers += 1
            stored, tokens = stored + size_of(answer.item) * processes, tokens + answer.tokens * processes

        def is_full() -> bool:
            self.show(f"Answering: {tokens} tokens, {tokens / (work.seconds - began + 1e-9):.0f} a second", now=False)
            return stored > most

        try:
            if not self._cluster:
                decoder = answerer.decoder(self.models, keep)
                answerer.answer(decoder, deadline.watch(numbers), lambda begun: is_full() or deadline.has_come(begun))
            elif not (is_full() or deadline.has_come()):
                from forerun.training.remote import answer_on

                with closing(answer_on(self._cluster, answerer, numbers, until - work.seconds)) as given:
                    for answer in takewhile(lambda _: not is_full(), given):
                        keep(answer)
        finally:
            writer.flush()
        if stored > most:
            self.show(f"The shards have reached {format_size(most)}, so the rest of the time goes to learning")
        accelerator.wait_for_everyone()

    def split_held_out(self, shards: Shards[Any]) -> tuple[list[Any], list[Any]]:
        """What is learned from, and what is held out."""
        learned = shards.where(lambda number: not self.prompts.is_held_out(number))
        if not learned:
            raise ForerunError("the model gave too little text to learn from: raise --minutes, or give other prompts")
        return learned, shards.where(self.prompts.is_held_out)


def _allow_many_files() -> None:
    """Each shard stays open while it is mapped, and a long run has more than a process may open by default."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (own for own in (10240, 2**16) if 0 <= soft < own):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _keep_freed_memory() -> None:
    """glibc maps each large tensor afresh, and its page faults take much of a step on the CPU."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
