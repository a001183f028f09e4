"""One description on two executors: the traced C++ graph against PyTorch, and PyTorch against transformers."""

import random
from typing import get_args

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny import FAMILIES, VOCABULARY, of_family, reference, reference_logits

from forerun import ForerunError, _core
from forerun.backends.native.buffers import BufferPlan
from forerun.backends.native.graph import build_graph, kv_shape
from forerun.backends.native.tracer import Tracer
from forerun.backends.torch.ops import TorchOps
from forerun.models.model import Model
from forerun.nn.decoder import Decoder
from forerun.nn.layers import Attention, Embedding, Head, Linear, Residual, RMSNorm, Sublayer
from forerun.nn.ops import Experts, Function, Gating, KvSlot, Routing, Scoring
from forerun.nn.rope import Rope
from forerun.nn.weights import Weight

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 40).tolist()


class WholeText:
    """Attention over one text that comes all at once, written out plainly."""

    def __init__(self, length):
        self.positions = torch.arange(length)
        self.written = {}

    def write(self, slot, keys, values):
        self.written[slot] = keys, values

    def attend(self, queries, slot, scoring):
        keys, values = (rows.repeat_interleave(queries.shape[1] // slot.heads, 1) for rows in self.written[slot])
        scores = torch.einsum("qhd,khd->hqk", queries, keys) * scoring.scale
        if scoring.cap:
            scores = torch.tanh(scores / scoring.cap) * scoring.cap
        distance = self.positions[:, None] - self.positions
        hidden = (distance < 0) | (distance >= (scoring.window or len(self.positions)))
        return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), values)


class RandomWeights(dict):
    """For both executors. Each is made when it is first wanted."""

    def of(self, weight):
        if weight.name not in self:
            generator = torch.Generator().manual_seed(len(self))
            self[weight.name] = torch.randn(weight.shape, generator=generator) / np.prod(weight.shape[1:]) ** 0.5
        return self[weight.name].numpy()

    def vector(self, weight):
        return self.of(weight)

    def matrices(self, weights):
        rows = np.concatenate([self.of(weight) for weight in weights])
        if rows.ndim == 3:  # each group fills whole panels
            rows = np.pad(rows, [(0, 0), (0, -rows.shape[1] % _core.PANEL), (0, 0)]).reshape(-1, rows.shape[2])
        arena = _core.Arena(_core.Matrix.bytes_for(_core.Format.f32, *rows.shape))
        matrix = _core.Matrix(arena, 0, _core.Format.f32, *rows.shape)
        matrix.pack(0, rows.ravel().view(np.uint8), _core.Format.f32)
        return [matrix]


def trace(network):
    tracer = Tracer()
    network(tracer)
    return tracer.finish()


def assert_executors_agree(network, weights, slots=(), outputs=7):
    store = _core.KvStore(kv_shape(slots, "f32"), 2) if slots else None
    nodes = trace(network)
    graph = build_graph(nodes, weights, _core.Pool(2), store, slots)
    logits, *_ = graph.run([([0, 1], 0, range(-1, len(TOKENS) - 1), TOKENS, outputs, 0, 0)])
    expected = network(TorchOps(weights, torch.tensor(TOKENS), WholeText(len(TOKENS))))[-outputs:].numpy()
    np.testing.assert_allclose(logits[:, :VOCABULARY], expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_description_gives_transformers_logits_in_pytorch(tiny, name):
    folder = of_family(tiny, name)
    ops = TorchOps(load_file(folder / "model.safetensors"), torch.tensor(TOKENS), WholeText(len(TOKENS)))
    np.testing.assert_allclose(Model(folder).decoder(ops), reference_logits(reference(folder), TOKENS), atol=1e-3)


def random_network(seed, weights):
    """Values are read again, sliced and combined at random, so that a buffer that is reused too soon shows."""

    def network(ops):
        rng = random.Random(seed)
        values = [ops.embed(Weight("table", (VOCABULARY, 24), is_vocabulary=True))]

        def some(width):
            value = rng.choice([value for value in values if value.shape[1] >= width])
            first = rng.choice([0, rng.randrange(value.shape[1] - width + 1)])
            return value[:, first : first + width]

        for step in range(25):
            width = rng.choice([8, 12, 24])
            x = some(width)
            vector = Weight(f"vector {step}", (width,))
            matrix = Weight(f"matrix {step}", (rng.choice([8, 24, 40]), width))
            weights.of(vector), weights.of(matrix)  # PyTorch also runs the ops that the graph leaves out
            choices = [
                lambda x=x, width=width: x + some(width),
                lambda x=x, width=width: x * ops.silu(some(width)),
                lambda x=x, width=width: ops.glu(x, some(width), "gelu"),
                lambda x=x, width=width: ops.concat(x, some(width)),
                lambda x=x, vector=vector: ops.add_bias(ops.gelu(x * 0.5), vector),
                lambda x=x, vector=vector: ops.rms_norm(x, vector, 0.01),
                lambda x=x, matrix=matrix: ops.linear(x, matrix),
                lambda x=x, matrix=matrix: ops.linear(x, matrix),
                lambda x=x: ops.rope(x, Rope((1.0, 0.1)), 4),
                lambda x=x, vector=vector: ops.apply(rng.choice(get_args(Function)), x * x + 0.5) * ops.vector(vector),
                lambda x=x: ops.repeat(ops.sum_runs(ops.clamp(x, -0.5, 1), 4), 4),
                lambda x=x: ops.rms_norm(x, None, 0.01, 4) * ops.repeat(ops.positions() * 0.1, x.shape[1]),
            ]
            values.append(rng.choice(choices)())
        last = ops.concat(*values[-6:], values[0])
        return ops.logits(last, Weight("head", (VOCABULARY, last.shape[1]), is_vocabulary=True), scale=0.5, cap=9)

    return network


@pytest.mark.parametrize("seed", range(60))
def test_any_network_gives_the_same_in_the_graph_as_in_pytorch(seed):
    weights = RandomWeights()
    assert_executors_agree(random_network(seed, weights), weights)


@pytest.mark.parametrize(
    ("routing", "gating"),
    [
        (Routing(3, renormalise=False), Gating("gelu")),
        (Routing(1, is_sigmoid=True, epsilon=0.1, scale=2.5), Gating("relu2")),
        (Routing(5), Gating("silu", limit=0.5, slope=1.7, value_offset=1)),
        (Routing(2, is_sigmoid=True), Gating("silu", gate_cap=0.5, value_cap=0.8)),
    ],
)
def test_experts_and_products_by_head_give_the_same_in_the_graph_as_in_pytorch(routing, gating):
    weights = RandomWeights()
    shapes = {"gate": (5, 40, 24), "up": (5, 40, 24), "down": (5, 24, 40), "up_bias": (5, 40), "down_bias": (5, 24)}
    parts = {name: Weight(name, shape) for name, shape in (shapes | {"selection_bias": (5,), "scales": (5,)}).items()}
    experts = Experts(
        routing=routing, gating=gating, **parts | ({"gate": None} if gating.activation == "relu2" else {})
    )

    def network(ops):
        x = ops.embed(Weight("table", (VOCABULARY, 24), is_vocabulary=True)) * 30
        mixed = ops.experts(x, x[:, :5], experts)
        by_head = [ops.linear_by_head(mixed, Weight(f"{groups} groups", (groups, 10, 8))) for groups in (1, 3)]
        return ops.logits(ops.concat(*by_head), Weight("head", (VOCABULARY, 60), is_vocabulary=True))

    assert_executors_agree(network, weights)


class SharedKvAttention(Sublayer):
    """Reads the KV that an earlier layer wrote."""

    def __init__(self, name, slot):
        self.q_proj = Linear(f"{name}.q", 24, 2 * slot.head_dim)
        self.o_proj = Linear(f"{name}.o", 2 * slot.head_dim, 24)
        self.slot = slot

    def __call__(self, ops, x):
        return self.o_proj(ops, ops.attend(self.q_proj(ops, x), self.slot, Scoring(0.3, window=9)))


def attention(name, slot):
    kv_width = slot.heads * slot.head_dim
    return Attention(
        q_proj=Linear(f"{name}.q", 24, 2 * slot.head_dim),
        k_proj=Linear(f"{name}.k", 24, kv_width),
        v_proj=Linear(f"{name}.v", 24, kv_width),
        o_proj=Linear(f"{name}.o", 2 * slot.head_dim, 24),
        heads=2,
        slot=slot,
        rope=Rope((1.0, 0.1)),
        scoring=Scoring(0.3),
    )


def test_layers_may_differ_in_their_heads_share_kv_and_run_twice():
    small, large, second_time = KvSlot("small", 2, 8), KvSlot("large", 1, 40), KvSlot("again", 1, 40)
    mixers = [attention("a", small), attention("b", large), attention("b", second_time), SharedKvAttention("c", small)]
    decoder = Decoder(
        embedding=Embedding("table", VOCABULARY, 24),
        layers=[[Residual(RMSNorm("norm", 24, 0.01), mixer)] for mixer in mixers],
        norm=RMSNorm("final", 24, 0.01),
        head=Head("table", VOCABULARY, 24),
    )
    assert decoder.find(KvSlot) == [small, large, second_time]
    assert_executors_agree(decoder, RandomWeights(), decoder.find(KvSlot))


@pytest.mark.parametrize("name", ["Llama with biases", "Phi-3", "Gemma 3"])
def test_projections_are_fused_and_buffers_reused(tiny, name):
    decoder = Model(of_family(tiny, name)).decoder
    nodes = trace(decoder)
    assert sum(node.op == "linear" for node in nodes) == 4 * len(decoder.layers)
    assert len(BufferPlan(nodes).widths) <= 5


def test_a_value_cannot_outlive_its_stage():
    tracer = Tracer()
    embedded = tracer.embed(Weight("table", (9, 8)))
    with pytest.raises(ForerunError, match="only the hidden state"):
        tracer.end_stage(embedded) + embedded
