"""Drafting, the target's pass, sampling and the walk, as one function of tensors with no way back to the host."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from forerun.backends.torch.fixed import FixedBackend
from forerun.backends.torch.graphs import Inputs, Outputs
from forerun.engine.cuda_graph.sampler import DeviceSampler
from forerun.planning.shapes import RANKS, Shape
from forerun.tree import ancestry

# The rows of the table that a step returns. Each has an entry for every node.
TOKEN = 0
CHOSEN = 1  # the target's choice after the node
RANK = 2  # of that choice, among the draft model's guesses
REACHED = 3  # whether the node is on the accepted path
FINITE = 4  # whether the choice had a finite score


class _Level(NamedTuple):
    """One pass of the draft model."""

    parents: Tensor  # the nodes that it runs
    children: Tensor  # the nodes that it gives tokens to
    rows: Tensor  # for each child, its parent's row in the pass
    ranks: Tensor  # for each child, which of its parent's guesses it takes


class Program:
    """The step for one shape of tree."""

    def __init__(self, shape: Shape, target: FixedBackend, draft: FixedBackend | None) -> None:
        def constant(values: Any) -> Tensor:
            return torch.as_tensor(np.array(values), device=target.device)

        self._shape = shape
        self._target = target
        self._draft = draft if shape.depth else None
        ancestors = ancestry(shape.parents)
        nodes = range(len(shape))
        self._nodes = constant(nodes)
        self._depths = constant(shape.depths)
        self._parents = constant([0, *shape.parents[1:]])
        self._ancestors = constant(ancestors)
        self._branches = constant(ancestors & (np.array(nodes) > 0))  # without the root
        # The draft model's tree hangs from the token before the root, which it has no KV for if that was a leaf.
        self._draft_ancestors = constant(ancestry([-1, *(parent + 1 for parent in shape.parents)]))
        paths = [np.flatnonzero(row) for row in ancestors]
        self._paths = constant([np.pad(path, (0, shape.depth + 1 - len(path)), mode="edge") for path in paths])
        self._levels = []
        for depth in range(shape.depth):
            children = [node for node in nodes if shape.depths[node] == depth + 1]
            parents = sorted({shape.parents[child] for child in children})
            rows = [parents.index(shape.parents[child]) for child in children]
            ranks = [shape.paths[child][-1] for child in children]
            self._levels.append(_Level(constant(parents), constant(children), constant(rows), constant(ranks)))
        worst_rank = max((rank for path in shape.paths for rank in path), default=0)
        self._width = min(target.vocab_size, max(RANKS, 1 + worst_rank))

    def __call__(self, inputs: Inputs) -> Outputs:
        """Returns the table, [sequences, its rows, nodes], and the logits along each accepted path.

        Leaves the KV of each accepted path in the first pending slots of both models.
        """
        shape = self._shape
        target = self._target
        draft = self._draft
        starts, previous, root, lacks_previous = inputs["texts"].unbind(1)
        sampler = DeviceSampler(inputs, starts + 1, shape.depth, target.vocab_size)

        # Draft, one level of the tree at a time.
        tokens = root[:, None].repeat(1, len(shape))  # [sequences, nodes]
        guesses = tokens.new_full((*tokens.shape, self._width), -1)
        if draft:
            draft_trees = draft.trees(inputs["draft_table"], starts - 1, self._draft_ancestors)
            for depth, (parents, children, rows, ranks) in enumerate(self._levels):
                if depth == 0:
                    nodes = self._nodes[:2]
                    ids = torch.stack([previous, root], 1)
                    writes = torch.stack([lacks_previous, torch.ones_like(lacks_previous)], 1) > 0
                else:
                    nodes = parents + 1
                    ids = tokens[:, parents]
                    writes = None
                ids = ids.masked_fill(ids >= draft.vocab_size, 0)
                logits = draft.logits(draft_trees, nodes, ids, writes)[:, -len(parents) :]
                best = sampler.scores(logits, tokens, self._branches[parents]).topk(self._width).indices
                guesses[:, parents] = best
                tokens[:, children] = best[:, rows, ranks]

        # Verify: a node is reached if every token on its branch is what the target chose at the parent.
        trees = target.trees(inputs["table"], starts, self._ancestors)
        logits = target.logits(trees, self._nodes, tokens)
        best_scores, chosen = sampler.scores(logits, tokens, self._branches).max(2)
        matches = tokens == chosen[:, self._parents]
        reached = (matches[:, None] | ~self._branches).all(2)
        path = self._paths[(reached * self._depths).argmax(1)]
        if draft and len(shape) > shape.depth + 1:  # a chain lies in order already
            target.keep_path(trees, path)
            draft.keep_path(draft_trees._replace(starts=starts), path)

        is_before_choice = (guesses == chosen[:, :, None]).cumsum(2) == 0
        choice_ranks = is_before_choice.sum(2)
        finite = best_scores.isfinite() & logits.amax(2).isfinite()  # a ban or a cut may hide a NaN from the scores
        table = torch.stack([tokens, chosen, choice_ranks, reached.long(), finite.long()], 1)
        return table, logits.take_along_dim(path[:, :, None], 1)
