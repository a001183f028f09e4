"""A trained drafter on the C++ kernels. Each job is recorded once, and is then one call."""

from collections.abc import Sequence

import numpy as np

from forerun import _core
from forerun.backends.base import Cache, Embeddings, Rows
from forerun.backends.native.backend import compact, segment_of
from forerun.backends.native.recorder import OUTPUTS, Recorder
from forerun.backends.native.weights import reads_streams_faster
from forerun.backends.trained import Job, TrainedBackend, tokens_of
from forerun.models.drafters.drafter import TrainedDrafter
from forerun.tree import Floats


def cache_shape(drafter: TrainedDrafter, weights: str) -> _core.KvShape:
    config, precision = drafter.network.attention, _core.Format.f32 if weights == "f32" else _core.Format.f16
    return _core.KvShape(precision, *((config.layers, config.kv_heads, config.head_dim) if config else (1, 1, 1)))


class NativeTrained(TrainedBackend):
    def __init__(
        self,
        drafter: TrainedDrafter,
        weights: str,
        pool: _core.Pool,
        tables: tuple[Embeddings, Embeddings],
        pages: int,
        idle_pages: int,
    ) -> None:
        """`tables` are the target's embeddings and its head."""
        super().__init__(drafter, pages, idle_pages)
        self._weights, self._pool, (self._table, self._head) = weights, pool, tables
        self._store = _core.KvStore(cache_shape(drafter, weights), pages)
        self._matrices: dict[str, _core.Matrix] = {}
        self._recorded: dict[Job, tuple[_core.Tape, list[str]]] = {}

    def load(self) -> None:
        if self._matrices:
            return
        drafter, weights = self.drafter, self._weights
        matrices = {name: _packed(drafter.head_rows(name, self._head.rows), weights) for name in self.network.heads}
        for name in (name for name, shape in self.network.shapes.items() if len(shape) == 2):
            # A few dimensions of the target's states are huge, so as inputs in 8 bits they would drown the rest.
            own = "bf16" if name == "fc.weight" and weights in ("q8", "q4") else weights
            matrices[name.removesuffix(".weight")] = _packed(drafter.weights(name), own)
        self._vectors = {name: drafter.weights(name) for name, shape in self.network.shapes.items() if len(shape) == 1}
        self._matrices = matrices

    def _run(self, job: Job, work: Sequence[Rows], inputs: Floats | None) -> list[Floats]:
        tape, tables = self._recorded.get(job) or self._recorded.setdefault(job, self._record(job, inputs))
        tokens, arrays = tokens_of(work), [] if inputs is None else [inputs.ravel()]
        arrays += [self._embed(tokens, table).ravel() for table in tables]
        return tape.run(list(map(segment_of, work)) if self.network.attention else (), arrays)

    def _record(self, job: Job, inputs: Floats | None) -> tuple[_core.Tape, list[str]]:
        """And the tables whose embeddings it takes. The recorder refers to this object, so it must not be kept."""
        rope = config.attention[0].rope if (config := self.network.attention) else None
        tape = _core.Tape(self._pool, self._store, *((rope.frequencies, rope.scale) if rope else ((), 1)))
        recorder = Recorder(tape, self.drafter, self._matrices, self._vectors, self._embed)
        state = None if inputs is None else recorder.input(inputs.shape[1])
        results = job.run(self.network, recorder, recorder, state, None, OUTPUTS if config else None)
        tape.finish([value.number for value in results])
        return tape, recorder.tables

    def _embed(self, tokens: Sequence[int], table: str) -> Floats:
        return self.drafter.embed(tokens, table, self._table.rows)

    def _compact(self, cache: Cache, path: list[int]) -> None:
        compact(self._store, cache, path)

    def _copy_page(self, source: int, destination: int) -> None:
        self._store.copy_page(source, destination)


def _packed(rows: Floats, weights: str) -> _core.Matrix:
    packed = _core.Format["bf16" if weights == "auto" else weights]
    channels, inputs = rows.shape
    arena = _core.Arena(_core.Matrix.bytes_for(packed, channels, inputs))
    matrix = _core.Matrix(arena, 0, packed, channels, inputs, not reads_streams_faster())
    matrix.pack(0, rows.ravel().view(np.uint8), _core.Format.f32)
    return matrix
