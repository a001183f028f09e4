"""What a model will take in memory and time on the native back end, known before it is loaded."""

import math
from functools import cached_property, partial

from forerun import _core
from forerun.backends.base import CostHint
from forerun.backends.native import decoder, trained
from forerun.backends.native.backend import NativeBackend
from forerun.backends.native.embeddings import NativeEmbeddings
from forerun.backends.native.weights import Stack
from forerun.backends.trained import TrainedPlan, weights_in_a_step
from forerun.errors import ForerunError
from forerun.machine import format_size, free_memory
from forerun.models.drafters.drafter import TrainedDrafter
from forerun.models.model import Model
from forerun.models.tensors import FLOAT_BYTES

_PYTHON_SECONDS = 1e-4  # of a trained drafter's step
# A usual machine: bytes read in a second, and multiply-adds with float and with integer weights.
_BANDWIDTH, _FLOAT_RATE, _INTEGER_RATE = 25e9, 150e9, 300e9


class NativeLoader:
    name = "native"
    accelerator: str | None = None
    backend: NativeBackend  # once it has started

    def __init__(self, model: Model, weights: str, pool: _core.Pool) -> None:
        self._model, self._config, self._weights, self._pool = model, model.config, weights, pool

    @cached_property
    def packed(self) -> str:
        # On the config's word first, so that a model can be refused before it is downloaded.
        declared = (self._model.declared_format or "auto") if self._weights == "auto" else self._weights
        self._check_fits(declared, self.weight_bytes(declared))
        return self._stored if self._weights == "auto" else self._weights

    @property
    def page_bytes(self) -> int:
        return self.cache_shape().page_bytes()

    @property
    def cost_hint(self) -> CostHint:
        config = self._config
        return CostHint(
            reading=self.weight_bytes(self.packed) / _BANDWIDTH,
            row=self._weight_count / (_FLOAT_RATE if self.packed in FLOAT_BYTES else _INTEGER_RATE),
            slot=self.page_bytes / _core.PAGE_SLOTS / 15e9,
            pair=2 * config.layers * config.heads * config.head_dim / 75e9,
        )

    def spare_memory(self) -> int:
        return free_memory() - self._checkpoint_bytes(self.packed)

    def start(self, pages: int, idle_pages: int) -> NativeBackend:
        self._check_fits(self.packed, self._checkpoint_bytes(self.packed))
        self.backend = NativeBackend(
            self._model, self._weights, self._pool, self.cache_shape(), self.cost_hint, pages, idle_pages
        )
        return self.backend

    def embeddings(self) -> NativeEmbeddings:
        config = self._config
        return NativeEmbeddings(lambda: self.backend.embedding_table, config.vocab_size, config.hidden_size, self._pool)

    def head(self) -> NativeEmbeddings:
        config = self._config
        return NativeEmbeddings(lambda: self.backend.head_table, config.vocab_size, config.hidden_size, self._pool)

    def check_shows_states(self) -> None:
        """It always does."""

    def plan_trained(self, drafter: TrainedDrafter, weights: str) -> TrainedPlan:
        count, page_bytes = weights_in_a_step(drafter), trained.cache_shape(drafter, weights).page_bytes()
        reading = _PYTHON_SECONDS + count * FLOAT_BYTES.get(weights, 1) / _BANDWIDTH
        hint = CostHint(reading, count / _INTEGER_RATE, 1e-9, 1e-9)  # its window keeps attention from growing
        start = partial(trained.NativeTrained, drafter, weights, self._pool, (self.embeddings(), self.head()))
        return TrainedPlan(page_bytes, hint, start)

    @cached_property
    def _stored(self) -> str:
        """The format of most of the layers' weights."""
        return self._stacks["0.gate_up"].parts("auto")[0].format("auto").name

    def cache_shape(self) -> _core.KvShape:
        precision, config = _core.Format.f32 if self.packed == "f32" else _core.Format.f16, self._config
        return _core.KvShape(precision, config.layers, config.kv_heads, config.head_dim)

    def weight_bytes(self, packed: str) -> int:
        if self._model.declared_format is None and packed in ("auto", self._stored):  # a mix of types
            return self._stored_bytes
        return self._weight_count * _core.Matrix.bytes_for(_core.Format[packed], 2**15, 2**15) // 2**30

    def _check_fits(self, packed: str, size: int) -> None:
        if size > (free := free_memory()):
            advice = "free some memory or choose a smaller model" if packed == "q4" else "try weights q8 or q4"
            raise ForerunError(
                f"{self._model.name} needs {format_size(size)} of memory and {format_size(free)} is free: {advice} "
                "(if more can be freed or swapped, set FORERUN_FREE_MEMORY to that size)"
            )

    @cached_property
    def _stored_bytes(self) -> int:
        return sum(stack.packed_bytes("auto") for stack in self._stacks.values())

    def _checkpoint_bytes(self, packed: str) -> int:
        """Unlike the config's estimate, this counts a head that the config does not tell of."""
        if self._weights == "auto":
            return self._stored_bytes
        return sum(stack.packed_bytes(packed) for stack in self._stacks.values())

    @cached_property
    def _stacks(self) -> dict[str, Stack]:
        return decoder.find_stacks(self._config, self._model.checkpoint)

    @cached_property
    def _weight_count(self) -> int:
        shapes = decoder.matrix_shapes(self._config).values()
        return sum(math.prod(shape) for parts in shapes for shape in parts.values())
