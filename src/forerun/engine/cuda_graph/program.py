"""Drafting, the target's pass, sampling and the walk, as one function of tensors with no way back to the host."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from forerun.backends.torch.fixed import FixedBackend
from forerun.backends.torch.graphs import Inputs, Outputs
from forerun.engine.cuda_graph.sampler import DeviceSampler
from forerun.planning.shapes import RANKS, Shape
from forerun.tree import ancestry


class Program:
    def __init__(self, shape: Shape, target: FixedBackend, draft: FixedBackend | None) -> None:
        def constant(values: Any) -> Tensor:
            return torch.as_tensor(np.array(values), device=target.device)

        self._shape, self._target, self._draft = shape, target, draft if shape.depth else None
        ancestors, nodes = ancestry(shape.parents), range(len(shape))
        self._nodes, self._depths = constant(nodes), constant(shape.depths)
        self._parents = constant([0, *shape.parents[1:]])
        self._ancestors, self._branches = constant(ancestors), constant(ancestors & (np.array(nodes) > 0))
        # The draft model's tree hangs from the token before the root, which it has not read if that was a leaf.
        self._draft_ancestors = constant(ancestry([-1, *(parent + 1 for parent in shape.parents)]))
        lines = [np.flatnonzero(row) for row in ancestors]
        self._paths = constant([np.pad(line, (0, shape.depth + 1 - len(line)), mode="edge") for line in lines])
        self._layers = []
        for depth in range(shape.depth):
            children = [node for node in nodes if shape.depths[node] == depth + 1]
            parents = sorted({shape.parents[child] for child in children})
            rows = [parents.index(shape.parents[child]) for child in children]
            ranks = [shape.paths[child][-1] for child in children]
            self._layers.append(tuple(map(constant, (parents, children, rows, ranks))))
        self._width = min(target.vocab_size, max(RANKS, *(1 + rank for path in shape.paths for rank in path), 1))

    def __call__(self, inputs: Inputs) -> Outputs:
        """Returns a table of integers, [sequences, 5, nodes], and the logits along each accepted path.

        For each node the table has its token, the target's choice after it, the draft model's rank of that choice,
        whether it was reached, and whether the choice had a finite score.
        """
        shape, target = self._shape, self._target
        starts, previous, root, unread = inputs["texts"].unbind(1)
        sampler = DeviceSampler(inputs, starts + 1, shape.depth, target.vocab_size)
        tokens = root[:, None].repeat(1, len(shape))
        guesses = tokens.new_full((*tokens.shape, self._width), -1)
        if draft := self._draft:
            drafts = draft.trees(inputs["draft_table"], starts - 1, self._draft_ancestors)
            for depth, (parents, children, rows, ranks) in enumerate(self._layers):
                nodes, read, writes = parents + 1, tokens[:, parents], None
                if depth == 0:
                    nodes, read = self._nodes[:2], torch.stack([previous, root], 1)
                    writes = torch.stack([unread, torch.ones_like(unread)], 1) > 0
                logits = draft.logits(drafts, nodes, read * (read < draft.vocab_size), writes)[:, -len(parents) :]
                best = sampler.scores(logits, tokens, self._branches[parents]).topk(self._width).indices
                guesses[:, parents], tokens[:, children] = best, best[:, rows, ranks]

        trees = target.trees(inputs["table"], starts, self._ancestors)
        logits = target.logits(trees, self._nodes, tokens)
        peaks, chosen = sampler.scores(logits, tokens, self._branches).max(2)
        reached = ((tokens == chosen[:, self._parents])[:, None] | ~self._branches).all(2)
        path = self._paths[(reached * self._depths).argmax(1)]
        if draft and len(shape) > shape.depth + 1:  # a chain lies in order already
            target.keep_path(trees, path)
            draft.keep_path(drafts._replace(starts=starts), path)
        places = ((guesses == chosen[:, :, None]).cumsum(2) == 0).sum(2)
        finite = peaks.isfinite() & logits.amax(2).isfinite()  # a ban or a cut may hide a NaN from the scores
        table = torch.stack([tokens, chosen, places, reached.long(), finite.long()], 1)
        return table, logits.take_along_dim(path[:, :, None], 1)
