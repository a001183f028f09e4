"""Attention in which a small index chooses the groups of tokens that each row sees."""

from dataclasses import dataclass

from forerun.nn.layers import Attention, Module, Sublayer, sigmoid_gated
from forerun.nn.ops import Array, ConvSlot, KvSlot, Ops, SparseIndex
from forerun.nn.rope import Rope
from forerun.nn.streams import mean_of_parts


@dataclass(eq=False, kw_only=True)
class Indexer(Module):
    """A group's key is the mean of its tokens' keys, at the position of the first."""

    q_proj: Sublayer
    k_proj: Sublayer
    q_norm: Sublayer
    k_norm: Sublayer
    rope: Rope
    recent_keys: ConvSlot  # with a tap for each token of a group
    slot: KvSlot
    top_k: int

    @property
    def index(self) -> SparseIndex:
        return SparseIndex(self.slot, self.recent_keys.taps, self.top_k)

    def queries(self, ops: Ops, x: Array) -> Array:
        return ops.rope(self.q_norm(ops, self.q_proj(ops, x)), self.rope, self.slot.head_dim)

    def write_keys(self, ops: Ops, x: Array) -> None:
        """Each row writes the key of a group that would end with it. Only those of real groups are read."""
        width = self.slot.head_dim
        pooled = mean_of_parts(ops.conv(self.k_proj(ops, x), self.recent_keys, None), width)
        keys = ops.rope(self.k_norm(ops, pooled), self.rope, width, lag=self.index.group_size - 1)
        ops.write_kv(self.slot, keys, keys)


@dataclass(eq=False, kw_only=True)
class IndexedAttention(Attention):
    indexer: Indexer

    def __call__(self, ops: Ops, x: Array) -> Array:
        queries = self._with_position(ops, self.q_proj(ops, x), self.q_norm)
        self.write_kv(ops, x)
        index_queries = self.indexer.queries(ops, x)
        attended = ops.attend_sparse(queries, self.slot, self.scoring.scale, self.indexer.index, index_queries)
        if self.gate:
            attended = sigmoid_gated(ops, attended, self.gate(ops, x))
        return self.o_proj(ops, attended)

    def write_kv(self, ops: Ops, x: Array) -> None:
        super().write_kv(ops, x)
        self.indexer.write_keys(ops, x)
