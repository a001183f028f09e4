"""Makes the target its own drafter. A view reads the committed pages, and writes only past them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from forerun import _core
from forerun.backends.base import Cache, CostHint, Rows
from forerun.backends.branches import prefill
from forerun.backends.native import decoder
from forerun.backends.native.backend import NativeBackend, Segment, on_main_thread, segment_of, split_states
from forerun.backends.native.loader import NativeLoader
from forerun.backends.native.sketch import Sketch, View
from forerun.errors import UnavailableError
from forerun.machine import format_size
from forerun.models.config import Config
from forerun.models.tensors import FLOAT_BYTES
from forerun.tree import Floats

_Wanted = NDArray[np.bool_] | None


class Views:
    """Made before the target loads, and used after."""

    def __init__(self, loader: NativeLoader, config: Config) -> None:
        self._loader, self.layers, self.vocab_size = loader, config.layers, config.vocab_size
        sizes = {name: sum(map(math.prod, parts.values())) for name, parts in decoder.matrix_shapes(config).items()}
        self._sublayer_sizes = sizes["0.qkv"] + sizes["0.mix"], sizes["0.gate_up"] + sizes["0.down"]
        self._head_size = sizes["embeddings"]
        self.extra_bytes = self.extra_page_bytes = 0  # for the 4-bit copies
        self._coarse_program: _core.Program | None = None
        self._coarsened: WeakKeyDictionary[Cache, list[int]] = WeakKeyDictionary()

    @property
    def backend(self) -> NativeBackend:
        return self._loader.backend

    def reserve(self, view: View) -> None:
        loader = self._loader
        if view.coarse_weights and not loader.packed.startswith("q4"):
            if 2 * (size := loader.weight_bytes("q4")) > (spare := loader.spare_memory()):
                raise UnavailableError(
                    f"a 4-bit copy takes {format_size(size)} of the {format_size(spare)} spare", True
                )
            self.extra_bytes = size
        if view.coarse_cache:
            self.extra_page_bytes = loader.cache_shape().coarse_page_bytes()

    def load(self, view: View) -> None:
        if view.coarse_weights and self._coarse_program is None:
            self._coarse_program = self.backend.load("q4")[0] if self.extra_bytes else self.backend.program

    def cost_hint(self, view: View) -> CostHint:
        loader, whole, kept = self._loader, self._loader.cost_hint, view.sublayers(self.layers)
        share = (self._head_size + sum(self._sublayer_sizes[each % 2] for each in kept)) / (
            self._head_size + self.layers * sum(self._sublayer_sizes)
        )
        attention = max(0.01, 0 if view.window else sum(each % 2 == 0 for each in kept) / self.layers)
        reading, row, slot = whole.reading * share, whole.row * share, whole.slot * attention
        if view.coarse_weights:
            reading *= min(1, loader.weight_bytes("q4") / loader.weight_bytes(loader.packed))
            row /= 2 if loader.packed in FLOAT_BYTES else 1
        if view.coarse_cache:
            slot /= 2  # a third of the bytes, which must then be widened
        return CostHint(reading, row, slot, whole.pair * attention)

    def cost_share(self, view: View, context: int) -> float:
        """Of the target's pass, for one row, by the hints."""
        own, whole = self.cost_hint(view), self._loader.cost_hint
        context_seen = min(context, view.window) * (whole.slot + whole.pair)
        return (own.reading + context * (own.slot + own.pair) + context_seen) / (
            whole.reading + context * (whole.slot + whole.pair)
        )

    def sketch(self, cache: Cache, view: View) -> Sketch:
        """It lasts until the target's next pass on this cache, or until another view takes its slots."""
        sketch = self.backend.sketches.get(cache)
        if sketch is None or sketch.view != view or sketch.length != len(cache.tokens):
            sketch = Sketch.over(cache, view)
            self.backend.sketches[cache] = sketch
            if view.coarse_cache:
                self._coarsen(cache)
        return sketch

    def extend(self, sketches: Sequence[Sketch], work: Sequence[Rows], wanted: _Wanted) -> list[Floats]:
        """One pass of the view that these sketches share. There must be room for their rows."""
        view = sketches[0].view
        logits, states = self._run(work, view, wanted, range(0, 2 * view.exit + 1, 2) if view.starts_exactly else ())
        results = self.backend.settle(work, logits)
        for sketch, own in zip(sketches, () if states is None else split_states(states, work), strict=False):
            sketch.states.append(own)
        return results

    @contextmanager
    def fork(self, text: Sequence[int], rows: int, owner: str) -> Iterator[Cache | None]:
        """A cache of `text` with room for `rows`, if there is any. It shares the pages of others that hold the text."""
        cache = self.backend.open(text, owner)
        try:
            yield cache if prefill(self.backend, cache, text) and self.backend.has_room(cache, rows) else None
        finally:
            self.backend.close(cache)

    def glance(self, chains: Sequence[tuple[Cache, Sequence[int]]], view: View, wanted: _Wanted = None) -> Floats:
        """The logits at every token of a chain on each fork, which stays as it was."""
        work = [Rows(cache, tokens, range(-1, len(tokens) - 1), len(tokens)) for cache, tokens in chains]
        return self._run(work, view, wanted, ())[0][:, : self.vocab_size]

    def through_layer(self, fork: Cache, layer: int, states: Floats) -> Floats:
        """Each state is taken for that of the fork's next token."""
        segment, stages = (
            segment_of(Rows(fork, [0] * len(states), [-1] * len(states), 0)),
            [2 * layer + 1, 2 * layer + 2],
        )
        _, after = self.backend.program.run([segment], None, False, stages, states.ravel(), stages[1:])
        assert after is not None
        return np.asarray(after[0])

    def read_out(self, states: Floats, wanted: _Wanted) -> Floats:
        """Logits, as if these states had left the last layer."""
        nothing = [0] * len(states)  # no page is touched, and no token is read
        segment = nothing, 0, [-1] * len(states), nothing, len(states), 0, 0
        logits, _ = self.backend.program.run([segment], wanted, False, [2 * self.layers + 1], states.ravel())
        return logits[:, : self.vocab_size]

    def _run(
        self, work: Sequence[Rows], view: View, wanted: _Wanted, taps: Sequence[int]
    ) -> tuple[Floats, Floats | None]:
        program = self._coarse_program if view.coarse_weights else self.backend.program
        assert program
        stages = [0, *(1 + each for each in view.sublayers(self.layers)), 2 * self.layers + 1]
        return program.run([_seen_by(view, item) for item in work], wanted, on_main_thread(), stages, None, taps)

    def _coarsen(self, cache: Cache) -> None:
        done, pages = self._coarsened.get(cache, []), cache.pages[: _coarse_pages(len(cache.tokens))]
        if done != pages:
            for page in set(pages).difference(done):
                self.backend.store.coarsen(page)
            self._coarsened[cache] = pages


def _coarse_pages(committed: int) -> int:
    """The last full page stays as it is, since attention leans on recent tokens."""
    return max(0, committed // _core.PAGE_SLOTS - 1)


def _seen_by(view: View, item: Rows) -> Segment:
    pages, committed, parents, tokens, outputs, _, _ = segment_of(item)
    dropped = max(0, (committed - view.window) // _core.PAGE_SLOTS - 1) if view.window else 0
    left_out = dropped * _core.PAGE_SLOTS
    pages, committed = [*pages[:1], *pages[1 + dropped :]], committed - left_out
    return pages, committed, parents, tokens, outputs, left_out, _coarse_pages(committed) if view.coarse_cache else 0
