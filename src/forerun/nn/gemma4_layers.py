"""The layers that only Gemma 4 has: per-layer embeddings, a scalar on each layer, and experts beside a dense MLP."""

from dataclasses import dataclass

from forerun.nn.decoder import Decoder
from forerun.nn.layers import Embedding, Module, Sublayer
from forerun.nn.ops import Activation, Array, Experts, Ops
from forerun.nn.weights import Weight


@dataclass(eq=False, kw_only=True)
class PerLayerEmbedding(Module):
    """Gives each layer a narrow input of its own, from the token alone. The result has them side by side."""

    table: Embedding
    projection: Sublayer  # of the main embedding
    norm: Sublayer

    def __call__(self, ops: Ops, embedded: Array) -> Array:
        projected = self.projection(ops, embedded) * embedded.shape[1] ** -0.5
        return (self.norm(ops, projected) + self.table(ops)) * 2**-0.5


@dataclass(eq=False, kw_only=True)
class PerLayerInput(Module):
    """Adds one layer's share of the per-layer embedding, gated by the hidden state."""

    columns: slice
    gate: Sublayer
    projection: Sublayer
    norm: Sublayer
    activation: Activation

    def __call__(self, ops: Ops, x: Array, per_layer: Array) -> Array:
        gated = ops.glu(self.gate(ops, x), per_layer[:, self.columns], self.activation)
        return x + self.norm(ops, self.projection(ops, gated))


@dataclass(eq=False)
class LayerEnd(Sublayer):
    """All that follows a layer's attention. Its scalar multiplies the whole hidden state."""

    feed_forward: Sublayer
    per_layer_input: PerLayerInput | None
    scalar: Weight

    def __call__(self, ops: Ops, x: Array, per_layer: Array = None) -> Array:
        x = self.feed_forward(ops, x)
        if self.per_layer_input:
            x = self.per_layer_input(ops, x, per_layer)
        return x * ops.repeat(ops.vector(self.scalar), x.shape[1])


@dataclass(eq=False, kw_only=True)
class MLPAndExperts(Sublayer):
    """The sum of a dense MLP and routed experts. Each of them, and the router, norms the input in its own way."""

    mlp_norm: Sublayer
    mlp: Sublayer
    mlp_post_norm: Sublayer
    router_norm: Sublayer
    router: Sublayer
    experts_norm: Sublayer
    experts: Experts
    experts_post_norm: Sublayer

    def __call__(self, ops: Ops, x: Array) -> Array:
        dense = self.mlp(ops, self.mlp_norm(ops, x))
        router_logits = self.router(ops, self.router_norm(ops, x)) * x.shape[1] ** -0.5
        routed = ops.experts(self.experts_norm(ops, x), router_logits, self.experts)
        return self.mlp_post_norm(ops, dense) + self.experts_post_norm(ops, routed)


@dataclass(eq=False, kw_only=True)
class PerLayerDecoder(Decoder):
    """Carries the per-layer embedding from the first stage to the end of each layer."""

    per_layer_embedding: PerLayerEmbedding
    carries_more: bool = True

    def __call__(self, ops: Ops) -> Array:
        embedded = self.embedding(ops)
        per_layer = ops.carry(self.per_layer_embedding(ops, embedded))
        hidden = ops.end_stage(embedded)
        for stage in (*self.sublayers, self.norm):
            hidden = ops.end_stage(stage(ops, hidden, per_layer) if isinstance(stage, LayerEnd) else stage(ops, hidden))
        return self.head(ops, hidden)
