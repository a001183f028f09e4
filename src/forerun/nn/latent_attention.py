"""Multi-head latent attention (MLA), with its keys and values cached in their compressed form.

Every head's keys and values are projections of one latent vector, and all heads share the part of a key that RoPE
rotates. The projection to keys is applied to the queries instead, and that to values to the result. What remains is
attention over one KV head, which is the rotated part followed by the latent.
"""

from typing import NamedTuple

from forerun.nn.layers import Attention, Linear, RMSNorm, Sublayer
from forerun.nn.ops import Array, KvSlot, Ops, Scoring
from forerun.nn.rope import Rope
from forerun.nn.weights import Part, Weight

_EPSILON = 1e-6  # of the latents' norms, whatever rms_norm_eps is, as in transformers


class LatentShape(NamedTuple):
    width: int  # of the model
    heads: int
    query_rank: int | None  # None if queries take one projection, and not two
    kv_rank: int  # the latent's width
    plain_dim: int  # of the part of a query or key that is not rotated
    rope_dim: int
    value_dim: int
    is_interleaved: bool  # RoPE's pairs are neighbours, and not the halves of the rotated part

    @property
    def cached_dim(self) -> int:
        return self.rope_dim + self.kv_rank


def latent_attention(name: str, shape: LatentShape, rope: Rope) -> Attention:
    compressed = _Compressed(name, shape)
    return Attention(
        q_proj=_Queries(name, shape),
        k_proj=compressed,
        v_proj=compressed,
        o_proj=_Output(name, shape),
        heads=shape.heads,
        slot=KvSlot(name, 1, shape.cached_dim),
        rope=rope,
        scoring=Scoring((shape.plain_dim + shape.rope_dim) ** -0.5),
    )


class _Compressed(Sublayer):
    def __init__(self, name: str, shape: LatentShape) -> None:
        stored = Part(f"{name}.kv_a_proj_with_mqa.weight", (1, shape.cached_dim, shape.width))
        self.latent, self.pair_firsts, self.pair_seconds = _taken_apart(stored, shape.kv_rank, shape.is_interleaved)
        self.norm = RMSNorm(f"{name}.kv_a_layernorm", shape.kv_rank, _EPSILON)

    def __call__(self, ops: Ops, x: Array) -> Array:
        latent = self.norm(ops, ops.linear(x, self.latent))
        return ops.concat(ops.linear(x, self.pair_firsts), ops.linear(x, self.pair_seconds), latent)


class _Queries(Sublayer):
    def __init__(self, name: str, shape: LatentShape) -> None:
        self.heads = shape.heads
        self.compression: list[Sublayer] = []
        if shape.query_rank:
            self.compression.append(Linear(f"{name}.q_a_proj", shape.width, shape.query_rank))
            self.compression.append(RMSNorm(f"{name}.q_a_layernorm", shape.query_rank, _EPSILON))
        stored = Part(
            f"{name}.q_b_proj.weight" if shape.query_rank else f"{name}.q_proj.weight",
            (shape.heads, shape.plain_dim + shape.rope_dim, shape.query_rank or shape.width),
        )
        self.plain, self.pair_firsts, self.pair_seconds = _taken_apart(stored, shape.plain_dim, shape.is_interleaved)
        keys = _kv_b_proj(name, shape)._replace(rows=range(shape.plain_dim), transposed=True)
        self.to_latent = Weight(f"{name}.k_b_proj.weight", (shape.heads, shape.kv_rank, shape.plain_dim), parts=(keys,))

    def __call__(self, ops: Ops, x: Array) -> Array:
        for step in self.compression:
            x = step(ops, x)
        latents = _each_head(ops.linear_by_head(ops.linear(x, self.plain), self.to_latent), self.heads)
        firsts = _each_head(ops.linear(x, self.pair_firsts), self.heads)
        seconds = _each_head(ops.linear(x, self.pair_seconds), self.heads)
        return ops.concat(*(part for head in zip(firsts, seconds, latents, strict=True) for part in head))


class _Output(Sublayer):
    def __init__(self, name: str, shape: LatentShape) -> None:
        self.shape = shape
        values = _kv_b_proj(name, shape)._replace(rows=range(shape.plain_dim, shape.plain_dim + shape.value_dim))
        by_head = shape.heads, shape.value_dim, shape.kv_rank
        self.from_latent = Weight(f"{name}.v_b_proj.weight", by_head, parts=(values,))
        self.o_proj = Linear(f"{name}.o_proj", shape.heads * shape.value_dim, shape.width)

    def __call__(self, ops: Ops, x: Array) -> Array:
        latents = [head[:, self.shape.rope_dim :] for head in _each_head(x, self.shape.heads)]
        return self.o_proj(ops, ops.linear_by_head(ops.concat(*latents), self.from_latent))


def _kv_b_proj(name: str, shape: LatentShape) -> Part:
    """Each head's projection to keys, and then that to values. A GGUF file has the two apart."""
    return Part(f"{name}.kv_b_proj.weight", (shape.heads, shape.plain_dim + shape.value_dim, shape.kv_rank))


def _taken_apart(stored: Part, plain: int, is_interleaved: bool) -> list[Weight]:
    """Of each head's rows: the `plain` ones that it starts with, the first of each of RoPE's pairs, and the second."""
    heads, end, inputs = stored.shape
    if is_interleaved:
        firsts, seconds = range(plain, end, 2), range(plain + 1, end, 2)
    else:
        middle = (plain + end) // 2
        firsts, seconds = range(plain, middle), range(middle, end)
    return [
        Weight(f"{stored.name}.{label}", (heads * len(rows), inputs), parts=(stored._replace(rows=rows),))
        for label, rows in (("plain", range(plain)), ("firsts", firsts), ("seconds", seconds))
    ]


def _each_head(x: Array, heads: int) -> list[Array]:
    width = x.shape[1] // heads
    return [x[:, head * width : (head + 1) * width] for head in range(heads)]
