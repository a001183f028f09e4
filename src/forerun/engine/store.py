"""The models of one engine, with the threads and memory that they share."""

import copy
import hashlib
import logging
import os
import time
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from forerun import _core
from forerun.backends.base import Backend, CostHint, Embeddings
from forerun.backends.choice import TENSOR_PARALLEL, check_placement, choose_loader
from forerun.backends.native.loader import NativeLoader
from forerun.backends.native.views import Views
from forerun.backends.native.weights import FORMATS
from forerun.backends.trained import TrainedBackend
from forerun.engine.given import Given
from forerun.engine.memory import MOST_DRAFT_NODES, MOST_TABLE_BYTES, Allotment, budget_for, divide
from forerun.errors import ForerunError, UnavailableError, check_choice, check_integer
from forerun.files import cache_folder
from forerun.machine import default_threads, format_size, parse_size, processor_name
from forerun.models.drafters.decision import DecisionHead
from forerun.models.model import Live, Model, ModelName
from forerun.models.tensors import FLOAT_BYTES

log = logging.getLogger("forerun")


class _Beside(NamedTuple):
    name: str
    backend: Backend | TrainedBackend
    page_bytes: int
    cost_hint: CostHint


class ModelStore:
    """Weights load on first use, after every option and recipe has been checked."""

    def __init__(
        self,
        model: ModelName | Live,
        *,
        draft: ModelName | Live | None = None,
        weights: str = "auto",
        backend: str = "auto",
        threads: int | None = None,
        device: str = "auto",
        context: int | None = None,
        memory: int | str | None = None,
    ) -> None:
        check_choice("weight format", weights, FORMATS)
        device = device or "auto"
        check_placement(backend, device)
        sharers = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if backend == TENSOR_PARALLEL else 1
        threads = (
            max(1, default_threads() // sharers) if threads is None else check_integer("threads", threads, 1, 1024)
        )
        self._budget = None if memory is None else parse_size("memory", memory)
        if chosen := os.environ.get("FORERUN_ISA"):
            _core.use_instruction_set(check_choice("FORERUN_ISA for this processor:", chosen, _core.instruction_sets()))

        self.model = Model(model)
        longest = self.model.context
        self.asked_context = None if context is None else check_integer("context", context, 2, longest)
        self.given = Given(draft, self.model)
        self.drafts: dict[str, Backend] = {}
        self._trained: dict[str, tuple[TrainedBackend, CostHint]] = {}
        self._beside: list[_Beside] = []
        self._first: ModelStore | None = None
        self._members: dict[tuple[str, str], Backend] = {}
        self._views: Views | None = None
        self.total_nodes = MOST_DRAFT_NODES
        self.table_bytes = MOST_TABLE_BYTES
        try:
            self.pool = _core.Pool(threads)
        except RuntimeError as error:
            raise ForerunError(f"cannot start {threads} threads ({error}): ask for fewer") from None
        self.loader = choose_loader(self.model, weights, backend, device, self.pool)

    @property
    def packed(self) -> str:
        return self.loader.packed

    def with_draft(self, draft: ModelName | None, lasting: bool = True) -> Self:
        """The same target, and another draft. Unless `lasting`, that is freed with the result, and is not budgeted."""
        other = copy.copy(self)
        other.given, other.drafts, other._trained = Given(draft, self.model, lasting), {}, {}
        other._first, other._beside = self._first or self, self._beside if lasting else list(self._beside)
        return other

    @cached_property
    def target(self) -> Backend:
        if self._first:
            return self._first.target
        page_bytes = self._page_bytes + self._draft_page_bytes
        pages, self.total_nodes, self.table_bytes = self._allot(page_bytes)
        needed = self.asked_context or 2
        if pages * _core.PAGE_SLOTS < needed:
            size = budget_for(-(-needed // _core.PAGE_SLOTS), page_bytes, self._node_bytes)
            raise ForerunError(
                f"a context of {needed} needs {format_size(size)} of cache: raise memory or lower context"
            )
        return self.loader.start(pages, self._idle_pages(pages))

    @property
    def context(self) -> int:
        return self.asked_context or min(self.model.context, self.target.total_pages * _core.PAGE_SLOTS)

    def forget(self) -> None:
        """Drops what earlier requests left in the caches."""
        for backend in (self.target, *(each.backend for each in self._beside)):
            backend.forget()

    def describe_memory(self, context: int) -> str:
        pages, nodes = self.target.total_pages, self.total_nodes
        cache, drafts = (
            format_size(pages * (self._page_bytes + self._draft_page_bytes)),
            format_size(nodes * self._node_bytes + self.table_bytes),
        )
        copy = self._views.extra_bytes if self._views else 0
        return (
            f"The cache may grow to {cache} ({pages * _core.PAGE_SLOTS} tokens, {context} for one request), "
            f"and drafting to {drafts}."
        ) + (f" A 4-bit copy of the model, to draft with, takes {format_size(copy)}." if copy else "")

    def clock(self) -> float:
        return time.perf_counter()

    def target_cost_hint(self) -> CostHint:
        return self.loader.cost_hint

    def cost_file(self) -> Path | None:
        """Timings follow from the models' sizes, which their cost hints stand for, and not from their values."""
        target = self.model.name, self.packed, self.loader.cost_hint
        setup = processor_name(), _core.instruction_set(), self.pool.threads, target
        placement = self.loader.name, self.loader.accelerator
        drafts = [(each.name, each.cost_hint) for each in self._beside]
        name = hashlib.sha256(repr((setup, placement, drafts)).encode(errors="replace")).hexdigest()[:24]
        return cache_folder() / "costs" / f"{name}.json"

    def take_index(self) -> Path:
        if self.given.index is None:
            raise UnavailableError("there is no index: make one with forerun index, and give it as the draft")
        self.given.used = True
        return self.given.index

    def take_head(self) -> DecisionHead:
        if self.given.head is None:
            raise UnavailableError("there is no decision head: make one with forerun train, and give it as the draft")
        self.given.used = True
        return self.given.head

    def load_draft(self, weights: str) -> Backend:
        if check_choice("weight format", weights, FORMATS) not in self.drafts:
            is_given = self.given.names_a_model
            target_page_bytes = self._page_bytes  # a fault of the target's is reported as such, and first
            try:
                self.drafts[weights] = self._load_beside(self.draft_model, weights, target_page_bytes)
            except ForerunError as error:
                if is_given:
                    raise
                raise UnavailableError(str(error), True) from None
            self.given.used |= is_given
        return self.drafts[weights]

    def load_trained(self, weights: str) -> tuple[TrainedBackend, CostHint]:
        if (drafter := self.given.trained) is None:
            raise UnavailableError("there is no trained drafter: make one with forerun train, and give it as the draft")
        if check_choice("weight format", weights, FORMATS) not in self._trained:
            plan = self.loader.plan_trained(drafter, weights)
            pages = max(1, self._pages_beside(self._page_bytes + plan.page_bytes))
            backend = plan.start(pages, self._idle_pages(pages))
            self._beside.append(
                _Beside(f"{drafter.name} {drafter.network.kind} {weights}", backend, plan.page_bytes, plan.cost_hint)
            )
            self._trained[weights], self.given.used = (backend, plan.cost_hint), True
        return self._trained[weights]

    @property
    def draft_model(self) -> Model:
        return self.given.model

    def load_member(self, name: str, weights: str) -> Callable[[], Backend]:
        if self.model.traits.has_encoder:
            raise ForerunError(f"{self.model.name} has an encoder, so it cannot be part of a composed target")
        if name == "target":
            if weights != "auto":
                raise ForerunError("the target's format is the engine's: give weights there")
            return lambda: self.target
        model = self.draft_model if name == "draft" else Model(name)
        if not model.shares_ids_with(self.model):
            raise ForerunError(f"{model.name} has other tokens than {self.model.name}, so they cannot be composed")
        self.given.used |= name == "draft" and self.given.names_a_model
        if (key := (name, check_choice("weight format", weights, FORMATS))) not in self._members:
            self._members[key] = self._load_beside(model, weights, self._page_bytes)
        return lambda: self._members[key]

    def views(self) -> Views:
        if not isinstance(self.loader, NativeLoader):
            raise UnavailableError("only the native back end has views of a model: choose another recipe")
        self._views = self._views or Views(self.loader, self.model.config)
        return self._views

    def embeddings(self) -> Embeddings:
        return self.loader.embeddings()

    def _load_beside(self, draft: Model, weights: str, target_page_bytes: int) -> Backend:
        _check_encoder(draft, self.model)
        is_gguf_file = not (draft.repository or draft.live)
        on_the_cpu = is_gguf_file or not (self.loader.accelerator or draft.why_not_native)
        if not on_the_cpu:
            weights = weights if weights in FLOAT_BYTES else "auto"
        elif draft.declared_format is None and NativeLoader(draft, "auto", self.pool).packed not in FLOAT_BYTES:
            weights = "auto"  # quantising it again would only lose more
        loader = choose_loader(
            draft, weights, "native" if on_the_cpu else "torch", self.loader.accelerator or "cpu", self.pool
        )
        pages = self._pages_beside(target_page_bytes + loader.page_bytes)
        pages = max(1, min(pages, loader.spare_memory() // 2 // loader.page_bytes))  # it may be on another device
        backend = loader.start(pages, self._idle_pages(pages))
        if backend.shapes == "roots":
            raise ForerunError(f"{draft.name} cannot take back a guess, so it cannot draft: choose another")
        self._beside.append(_Beside(f"{draft.name} {weights}", backend, loader.page_bytes, loader.cost_hint))
        return backend

    def _pages_beside(self, page_bytes: int) -> int:
        """Once the target has loaded, what is free says nothing of the budget, so a draft gets as many as it has."""
        started = vars(self._first or self).get("target")
        return int(started.total_pages) if started else self._allot(page_bytes + self._draft_page_bytes).pages

    @property
    def _draft_page_bytes(self) -> int:
        return sum(each.page_bytes for each in self._beside)

    @property
    def _page_bytes(self) -> int:
        return self.loader.page_bytes + (self._views.extra_page_bytes if self._views else 0)

    def _spare_memory(self) -> int:
        return self.loader.spare_memory() - (self._views.extra_bytes if self._views else 0)

    @property
    def _node_bytes(self) -> int:
        """Logits from the target and from a draft model, and a grammar's mask."""
        return (4 + 4 + 1) * self.model.vocab_size

    def _allot(self, page_bytes: int) -> Allotment:
        """On the CPU, pages cost nothing until they are used."""
        spare = self._spare_memory()
        return divide(spare // 2 if self._budget is None else min(self._budget, spare), page_bytes, self._node_bytes)

    def _idle_pages(self, pages: int) -> int:
        """A budget that the user did not choose is not filled with old prefixes, beyond one whole context."""
        context = self.asked_context or self.model.context
        return pages if self._budget else max(pages // 4, -(-context // _core.PAGE_SLOTS))


def _check_encoder(draft: Model, target: Model) -> None:
    """A draft model's encoder is given the very input that the target's gets."""
    alike = target.traits.has_encoder and draft.traits.sound_bins == target.traits.sound_bins
    if draft.traits.has_encoder and not (alike and draft.shares_ids_with(target)):
        raise ForerunError(f"the encoder of {draft.name} cannot read {target.name}'s input: choose another draft")
