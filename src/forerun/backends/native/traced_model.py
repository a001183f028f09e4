"""A language model's trace, matched with its checkpoint and loaded into a graph."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from forerun import _core
from forerun.backends.native.graph import build_graph, last_on_every_row
from forerun.backends.native.tracer import Node, Tracer
from forerun.backends.native.weights import Stack, load_matrices
from forerun.errors import ForerunError
from forerun.models.tensor_names import HEAD
from forerun.models.tensors import Checkpoint
from forerun.nn.decoder import Decoder
from forerun.nn.ops import KvSlot, Weight
from forerun.tree import Floats


class LoadedModel(NamedTuple):
    """In one weight format."""

    graph: _core.Graph
    arena: _core.Arena  # the memory of its matrices
    embeddings: _core.Matrix
    head: _core.Matrix


class TracedModel:
    def __init__(self, decoder: Decoder, checkpoint: Checkpoint) -> None:
        """Reads no weights. Raises ForerunError unless the checkpoint has the decoder's tensors, and no others."""
        self.decoder = decoder.with_own_head() if HEAD in checkpoint.tensors else decoder
        self.checkpoint = checkpoint
        self.slots = self.decoder.find(KvSlot)
        weights = self.decoder.find(Weight)
        tensors = {weight.name: checkpoint.tensor(weight.name, *weight.shape) for weight in weights}
        for name in checkpoint.tensors:
            if name not in tensors:
                raise checkpoint.mismatch(f"{name!r:.100} has no place in the model")

        tracer = Tracer()
        self.decoder(tracer)
        self.nodes = tracer.finish()
        self.stacks = {
            _stack_name(node.weights): Stack([tensors[weight.name] for weight in node.weights], node.op != "linear")
            for node in self.nodes
            if node.op in ("embed", "linear", "logits")
        }

    def main_format(self, weights: str) -> str:
        """The format of most of the layers' weights, by their largest matrix."""
        in_layers = (stack for stack in self.stacks.values() if not stack.is_vocabulary)
        largest = max(in_layers, key=lambda stack: math.prod(stack.shape))
        return largest.parts(weights)[0].format(weights).name

    def packed_bytes(self, weights: str) -> int:
        return sum(stack.packed_bytes(weights) for stack in self.stacks.values())

    def streamed_bytes(self, weights: str) -> int:
        """What a pass reads: all but a table of embeddings that is not also the head."""
        embeddings = self.decoder.embedding.weight
        if embeddings == self.decoder.head.weight:
            return self.packed_bytes(weights)
        return self.packed_bytes(weights) - self.stacks[_stack_name([embeddings])].packed_bytes(weights)

    def multiply_adds(self, with_logits: bool) -> int:
        """In the matrix products of one row."""
        nodes: Sequence[Node] = self.nodes if with_logits else self.nodes[: last_on_every_row(self.nodes)]
        products = (node for node in nodes if node.op in ("linear", "logits"))
        return sum(math.prod(weight.shape) for node in products for weight in node.weights)

    def load(self, weights: str, pool: _core.Pool, store: _core.KvStore) -> LoadedModel:
        try:
            arena = _core.Arena(self.packed_bytes(weights))
            matrices = load_matrices(arena, self.checkpoint, self.stacks, weights, pool.threads)
        except MemoryError:
            name = self.checkpoint.name
            raise ForerunError(f"the system refused memory for {name}: lower memory or try weights q4") from None
        packed = _PackedWeights(self.checkpoint, matrices)
        (embeddings,) = packed.matrices([self.decoder.embedding.weight])
        (head,) = packed.matrices([self.decoder.head.weight])
        return LoadedModel(build_graph(self.nodes, packed, pool, store, self.slots), arena, embeddings, head)


class _PackedWeights:
    def __init__(self, checkpoint: Checkpoint, matrices: Mapping[str, Sequence[_core.Matrix]]) -> None:
        self._checkpoint = checkpoint
        self._matrices = matrices

    def matrices(self, weights: Sequence[Weight]) -> Sequence[_core.Matrix]:
        return self._matrices[_stack_name(weights)]

    def vector(self, weight: Weight) -> Floats:
        return self._checkpoint.vector(weight)


def _stack_name(weights: Sequence[Weight]) -> str:
    return " ".join(weight.name for weight in weights)
