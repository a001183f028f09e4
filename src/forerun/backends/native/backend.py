"""Runs a model on the C++ kernels."""

import math
import threading
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from forerun import _core
from forerun.backends.base import Cache, CostHint, Rows
from forerun.backends.native import decoder
from forerun.backends.native.kv_scales import set_kv_scales
from forerun.backends.native.sketch import Sketch, View
from forerun.backends.native.weights import load_matrices
from forerun.backends.pages import PagedCaches
from forerun.errors import EngineError, ForerunError
from forerun.models.model import Model
from forerun.tree import Floats

Segment = tuple[Sequence[int], int, Sequence[int], Sequence[int], int, int, int]
"""As in csrc/batch.h."""


class NativeBackend(PagedCaches):
    def __init__(
        self,
        model: Model,
        weights: str,
        pool: _core.Pool,
        shape: _core.KvShape,
        cost_hint: CostHint,
        pages: int,
        idle_pages: int,
    ) -> None:
        super().__init__(pages, _core.PAGE_SLOTS, idle_pages)
        config = model.config
        self.vocab_size = config.vocab_size
        self.context, self.layers = config.context, config.layers
        checkpoint = model.checkpoint
        stacks = decoder.find_stacks(config, checkpoint)
        self.weights = stacks["0.gate_up"].parts(weights)[0].format(weights).name
        self.cost_hint = cost_hint
        self.weight_bytes = sum(stack.packed_bytes(weights) for stack in stacks.values())
        # A pass reads all but a separate table of embeddings, of which it takes single rows.
        self.streamed_bytes = self.weight_bytes - ("head" in stacks) * stacks["embeddings"].packed_bytes(weights)
        self.layer_weights = sum(math.prod(stack.shape) for stack in stacks.values() if not stack.is_vocabulary)
        skipped = sum(math.prod(stacks[f"0.{name}"].shape) for name in ("mix", "gate_up", "down"))
        self.prefill_weights = self.layer_weights - skipped  # a prompt's rows stop at the last layer's attention
        self.head_weights = config.vocab_size * config.hidden_size
        self._model, self._stacks, self._pool = model, stacks, pool
        self.sketches: WeakKeyDictionary[Cache, Sketch] = WeakKeyDictionary()
        try:
            self.store = _core.KvStore(shape, pages)
        except MemoryError:
            raise ForerunError(f"the system refused memory for the cache of {model.name}: lower memory") from None
        if self.weights != "f32":  # which has a float32 cache
            set_kv_scales(self.store, config, checkpoint, stacks)
        self.program, self.arena, self.embedding_table, self.head_table = self.load(weights)

    def load(self, weights: str) -> tuple[_core.Program, _core.Arena, _core.Matrix, _core.Matrix]:
        """The model in this format, on the one cache, with its memory, embeddings and head."""
        model = self._model
        try:
            arena = _core.Arena(sum(stack.packed_bytes(weights) for stack in self._stacks.values()))
            matrices = load_matrices(arena, model.checkpoint, self._stacks, weights, self._pool.threads)
        except MemoryError:
            raise ForerunError(f"the system refused memory for {model.name}: lower memory or try weights q4") from None
        program = _core.Program(self._pool, self.store)
        decoder.describe(program, model.config, model.checkpoint, matrices)
        return program, arena, matrices["embeddings"][0], matrices.get("head", matrices["embeddings"])[0]

    def forward(self, work: Sequence[Rows], wanted: NDArray[np.bool_] | None = None) -> list[Floats]:
        return self._pass(work, (), wanted)[0]

    def inspect(
        self, work: Sequence[Rows], layers: Sequence[int], wanted: NDArray[np.bool_] | None = None
    ) -> list[tuple[Floats, Floats]]:
        logits, states = self._pass(work, layers, wanted)
        assert states is not None
        return list(zip(logits, split_states(states, work), strict=True))

    def begin(self, work: Sequence[Rows], layer: int) -> list[Floats]:
        """The target's pass goes on from these states, for the nodes that come in the same order."""
        sketches, parts, stages = [], [], range(2 * layer + 1)
        for cache, tokens, parents, new, _ in work:
            sketch = self.sketches.pop(cache, None)  # until it is whole again
            if not (sketch and sketch.is_of(View(exit=layer), len(cache.tokens), tokens[:-new], parents[:-new])):
                sketch = Sketch.over(cache, View(exit=layer))
            done = len(sketch.cache.pending_tokens)
            sketches.append(sketch)
            parts.append(Rows(sketch.cache, tokens[done:], parents[done:], 0))
        _, states = self.program.run(list(map(segment_of, parts)), None, on_main_thread(), stages, taps=stages[::2])
        assert states is not None
        for item, sketch, part, own in zip(work, sketches, parts, split_states(states, parts), strict=True):
            self.note_pending(part)
            sketch.states.append(own)
            self.sketches[item.cache] = sketch
        return [sketch.states[-1][-1, -item.outputs :] for item, sketch in zip(work, sketches, strict=True)]

    def _pass(
        self, work: Sequence[Rows], layers: Sequence[int], wanted: NDArray[np.bool_] | None
    ) -> tuple[list[Floats], Floats | None]:
        if not all(self.has_room(item.cache, len(item.tokens)) for item in work):
            raise EngineError("the cache is full: raise memory")
        segments, early = list(map(segment_of, work)), self._early_layers(work) if self.sketches else None
        taps = [min(2 * n, 2 * self.layers + 1) for n in layers]
        if early is None:
            logits, states = self.program.run(segments, wanted, on_main_thread(), taps=taps)
        else:
            stages = range(2 * len(early) - 1, 2 * self.layers + 2)
            taps = [tap for tap in taps if tap in stages]
            logits, late = self.program.run(segments, wanted, on_main_thread(), stages, early[-1].ravel(), taps)
            states = early[[n for n in layers if n < len(early)]]
            states = states if late is None else np.concatenate([states, late])
        return self.settle(work, logits), states

    def settle(self, work: Sequence[Rows], logits: Floats) -> list[Floats]:
        """Notes a finished pass's nodes as pending, and deals out its logits."""
        results, first = [], 0
        for item in work:
            self.note_pending(item)
            results.append(logits[first : first + item.outputs, : self.vocab_size])
            first += item.outputs
        return results

    def drop_pending(self, cache: Cache) -> None:
        self.sketches.pop(cache, None)
        super().drop_pending(cache)

    def _early_layers(self, work: Sequence[Rows]) -> Floats | None:
        """Drops the sketches. If one has made a head start, gives every row's states up to its exit."""
        sketches = [self.sketches.pop(item.cache, None) for item in work]
        starts = [sketch.head_start(item) if sketch else None for sketch, item in zip(sketches, work, strict=True)]
        if (first := next((start for start in starts if start is not None), None)) is None:
            return None
        done = [start if start is not None and len(start) == len(first) else first[:, :0] for start in starts]
        rest = [
            item._replace(tokens=item.tokens[own.shape[1] :], outputs=0) for item, own in zip(work, done, strict=True)
        ]
        stages = range(2 * len(first) - 1)
        _, states = self.program.run(list(map(segment_of, rest)), None, on_main_thread(), stages, taps=stages[::2])
        assert states is not None
        return np.concatenate(
            [part for pair in zip(done, split_states(states, rest), strict=True) for part in pair], axis=1
        )

    def _compact(self, cache: Cache, path: list[int]) -> None:
        compact(self.store, cache, path)

    def _copy_page(self, source: int, destination: int) -> None:
        self.store.copy_page(source, destination)


def compact(store: _core.KvStore, cache: Cache, path: list[int]) -> None:
    if path and path[-1] >= len(path):
        store.compact(cache.pages, len(cache.tokens), [len(cache.tokens) + node for node in path])


def segment_of(item: Rows) -> Segment:
    cache = item.cache
    return cache.pages, len(cache.tokens), [*cache.pending_parents, *item.parents], item.tokens, item.outputs, 0, 0


def split_states(states: Floats, work: Sequence[Rows]) -> list[Floats]:
    return np.split(states, np.cumsum([len(item.tokens) for item in work[:-1]], dtype=int), axis=1)


def on_main_thread() -> bool:
    """Only there can a signal stop a pass."""
    return threading.current_thread() is threading.main_thread()
