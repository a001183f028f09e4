"""The host's side of a step on the device: what to send, one wait, and what came of it."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from forerun.backends.base import Backend, Cache
from forerun.backends.torch.fixed import MOST_ROWS, FixedBackend
from forerun.backends.torch.graphs import bucket, padded
from forerun.drafting.base import Drafter
from forerun.drafting.sources.draft_model import DraftModel
from forerun.engine.cuda_graph.program import CHOSEN, FINITE, RANK, REACHED, TOKEN, Program
from forerun.engine.cuda_graph.sampler import runs_on_the_device, sampling_arrays
from forerun.engine.request import Request
from forerun.planning.shapes import Shape, ShapeChooser
from forerun.tree import DraftTree, Floats
from forerun.verifying.base import Verifier
from forerun.verifying.keyed import Keyed


class CudaGraphStep:
    def __init__(
        self,
        target: FixedBackend,
        drafter: Drafter,
        source: DraftModel | None,
        shape: Shape | None,
        clock: Callable[[], float],
    ) -> None:
        """Without a `shape`, each step takes the one that pays best."""
        self._target = target
        self._drafter = drafter
        self._source = source
        self._clock = clock
        self._draft = source.backend if source and isinstance(source.backend, FixedBackend) else None
        self._chooser = None if shape else ShapeChooser()
        if self._chooser:
            shapes = self._chooser.shapes
        else:
            assert shape
            shapes = [shape]
        self._programs = {each: Program(each, target, self._draft) for each in shapes}
        self._steps = Counter[Shape]()

    @torch.inference_mode()
    def run(self, requests: Sequence[Request]) -> bool:
        """Appends tokens to every request. Returns False, and appends none, if the host must take this step."""
        shape = self._choose(requests)
        if shape is None:
            return False
        draft_caches = self._reserve(requests, shape)
        if draft_caches is None:
            return False
        start = self._clock()
        caches = [request.cache for request in requests if request.cache]
        if not self._target.suits(caches, 1):
            return False

        graphs = self._target.graphs
        captures_before = graphs.captures
        program = self._programs[shape]
        table, logits = graphs.run(program, program, self._inputs(requests, caches, draft_caches))
        wants_logits = any(request.sampler.options.logprobs is not None for request in requests)
        host_logits = logits[: len(requests), :, : None if wants_logits else 0].to("cpu", non_blocking=True)
        results = table.cpu().numpy()[: len(requests)]  # the one synchronisation
        if (results[:, REACHED] > results[:, FINITE]).any():
            return False  # the host's sampler says why no token could be chosen

        ranks = []
        for index, (request, result) in enumerate(zip(requests, results.tolist(), strict=True)):
            draft_cache = draft_caches[index] if draft_caches else None
            ranks += self._accept(request, draft_cache, shape, result, host_logits[index].numpy())
        if self._chooser:
            # A step that captured its graph says nothing of what a replay costs.
            seconds = self._clock() - start if graphs.captures == captures_before else None
            self._chooser.observe(shape, bucket(len(requests)), seconds, ranks)
        self._steps[shape] += 1
        return True

    def explain(self) -> list[str]:
        return [
            f"{count} steps stayed on the device with {len(shape)} rows, {shape.depth} deep."
            for shape, count in self._steps.most_common()
        ]

    def _inputs(
        self, requests: Sequence[Request], caches: Sequence[Cache], draft_caches: Sequence[Cache]
    ) -> dict[str, NDArray[Any]]:
        # For each text: the root's position, the token before the root, the root, and whether the draft model
        # lacks the KV of that earlier token.
        rows = [[len(request.tokens) - 1, request.tokens[-2:][0], request.tokens[-1], 0] for request in requests]
        texts = padded(rows, np.int64, 1)
        arrays = {"texts": texts, "table": self._target.page_table(caches), **sampling_arrays(requests)}
        if self._draft and draft_caches:
            arrays["draft_table"] = self._draft.page_table(draft_caches)
            pairs = zip(requests, draft_caches, strict=True)
            texts[: len(requests), -1] = [len(request.tokens) - 1 - len(cache.tokens) for request, cache in pairs]
        return arrays

    def _choose(self, requests: Sequence[Request]) -> Shape | None:
        if not all(runs_on_the_device(r.sampler) for r in requests) or self._drafter.should_leave_fixed_plan(requests):
            return None
        depth = min(request.depth_limit for request in requests)
        if self._draft:
            depth = min(depth, max(0, self._draft.context - max(len(request.tokens) for request in requests)))
        nodes = min(request.node_limit for request in requests)
        fitting = [shape for shape in self._programs if shape.depth <= depth and len(shape) - 1 <= nodes]
        if self._chooser is None:
            return next(iter(fitting), None)
        batch = bucket(len(requests))
        return self._chooser.choose([shape for shape in fitting if batch * len(shape) <= MOST_ROWS], batch)

    def _reserve(self, requests: Sequence[Request], shape: Shape) -> list[Cache] | None:
        """The draft model's caches, if it has a part in this step. None if there is no room."""
        if not all(request.cache and self._target.reserve(request.cache, len(shape)) for request in requests):
            return None
        if not (self._source and shape.depth):
            return []
        caches = [self._source.lend(request, len(shape)) for request in requests]
        return None if None in caches else [cache for cache in caches if cache]

    def _accept(
        self, request: Request, draft_cache: Cache | None, shape: Shape, result: list[list[int]], logits: Floats
    ) -> list[int]:
        """Appends the accepted tokens to the request and to both KV caches. Returns the draft model's ranks of them."""
        assert request.cache
        tokens = result[TOKEN]
        path = [node for node in range(len(shape)) if result[REACHED][node]]
        tree = DraftTree(tokens[0])
        for node in range(1, len(shape)):
            tree.add(shape.parents[node], tokens[node], 0, DraftModel.name)
        self._target.note_chain(request.cache, [tokens[node] for node in path])
        expanded = [node for node in path if node in shape.parents]  # the draft model ran only these
        if self._source and self._draft and draft_cache:
            uncached = request.tokens[len(draft_cache.tokens) : -1]
            self._draft.note_chain(draft_cache, self._source.known([*uncached, *(tokens[node] for node in expanded)]))
        request.accept(tree, logits[shape.depths], (result[CHOSEN][node] for node in path), self._clock())
        return [result[RANK][node] for node in expanded]


def cuda_graph_step(
    target: Backend, drafter: Drafter, verifier: Verifier, clock: Callable[[], float]
) -> CudaGraphStep | None:
    """If these parts can all run on the device."""
    if not (isinstance(target, FixedBackend) and isinstance(verifier, Keyed)):
        return None
    plan = drafter.fixed_plan()
    if not plan:
        return None
    source = plan.source if isinstance(plan.source, DraftModel) and not plan.source.samples else None
    if plan.source and not (source and isinstance(source.backend, FixedBackend)):
        return None
    return CudaGraphStep(target, drafter, source, None if plan.paths is None else Shape(plan.paths), clock)
