"""The host's side of a step on the device: what to send, one wait, and what came of it."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import torch

from forerun.backends.base import Backend, Cache
from forerun.backends.torch.fixed import MOST_ROWS, FixedBackend
from forerun.backends.torch.graphs import bucket, padded
from forerun.drafting.base import Drafter
from forerun.drafting.sources.draft_model import DraftModel
from forerun.engine.cuda_graph.program import Program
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
        self._target, self._drafter, self._source, self._clock = target, drafter, source, clock
        self._draft = source.backend if source and isinstance(source.backend, FixedBackend) else None
        self._chooser = None if shape else ShapeChooser()
        shapes = self._chooser.shapes if self._chooser else [shape] if shape else []
        self._programs = {each: Program(each, target, self._draft) for each in shapes}
        self._steps = Counter[Shape]()

    @torch.inference_mode()
    def run(self, requests: Sequence[Request]) -> bool:
        if (shape := self._choose(requests)) is None or (drafts := self._reserve(requests, shape)) is None:
            return False
        start, target, draft = self._clock(), self._target, self._draft
        caches = [request.cache for request in requests if request.cache]
        if not target.suits(caches, 1):
            return False
        texts = padded([[len(r.tokens) - 1, r.tokens[-2:][0], r.tokens[-1], 0] for r in requests], np.int64, 1)
        arrays = {"texts": texts, "table": target.page_table(caches), **sampling_arrays(requests)}
        if draft and drafts:
            arrays["draft_table"] = draft.page_table(drafts)
            texts[: len(drafts), 3] = [
                len(r.tokens) - 1 - len(own.tokens) for r, own in zip(requests, drafts, strict=True)
            ]
        captures, program = target.graphs.captures, self._programs[shape]
        table, logits = target.graphs.run(program, program, arrays)
        wanted = any(request.sampler.options.logprobs is not None for request in requests)
        brought = logits[: len(requests), :, : None if wanted else 0].to("cpu", non_blocking=True)
        results = table.cpu().numpy()[: len(requests)]  # the one synchronisation
        if (results[:, 3] > results[:, 4]).any():
            return False  # the host's sampler says why no token could be chosen
        ranks = []
        for at, (request, result) in enumerate(zip(requests, results.tolist(), strict=True)):
            ranks += self._settle(request, drafts[at] if drafts else None, shape, result, brought[at].numpy())
        if self._chooser:
            seconds = self._clock() - start if captures == target.graphs.captures else None
            self._chooser.observe(shape, bucket(len(requests)), seconds, ranks)
        self._steps[shape] += 1
        return True

    def explain(self) -> list[str]:
        return [
            f"{count} steps stayed on the device with {len(shape)} rows, {shape.depth} deep."
            for shape, count in self._steps.most_common()
        ]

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
        drafts = [self._source.lend(r, len(shape)) for r in requests] if self._source and shape.depth else []
        return None if None in drafts else [cache for cache in drafts if cache]

    def _settle(
        self, request: Request, drafts: Cache | None, shape: Shape, result: list[list[int]], logits: Floats
    ) -> list[int]:
        """Returns the draft model's ranks of the tokens that were said."""
        assert request.cache
        tokens, chosen, ranks, reached, _ = result
        tree, path = DraftTree(tokens[0]), [node for node in range(len(shape)) if reached[node]]
        for node in range(1, len(shape)):
            tree.add(shape.parents[node], tokens[node], 0, DraftModel.name)
        self._target.note_chain(request.cache, [tokens[node] for node in path])
        read = [node for node in path if node in shape.parents]
        if self._source and self._draft and drafts:
            unread = request.tokens[len(drafts.tokens) : -1]
            self._draft.note_chain(drafts, self._source.known([*unread, *(tokens[node] for node in read)]))
        request.accept(tree, logits[shape.depths], (chosen[node] for node in path), self._clock())
        return [ranks[node] for node in read]


def cuda_graph_step(
    target: Backend, drafter: Drafter, verifier: Verifier, clock: Callable[[], float]
) -> CudaGraphStep | None:
    """If these parts can all run on the device."""
    if not (isinstance(target, FixedBackend) and isinstance(verifier, Keyed) and (plan := drafter.fixed_plan())):
        return None
    source = plan.source if isinstance(plan.source, DraftModel) and not plan.source.samples else None
    if plan.source and not (source and isinstance(source.backend, FixedBackend)):
        return None
    return CudaGraphStep(target, drafter, source, None if plan.paths is None else Shape(plan.paths), clock)
