"""The one decoder, as a list of operations.

Stage 0 is the embedding. Each layer's attention and MLP are the next two stages, and the last is the final norm.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from forerun import _core
from forerun.backends.native.weights import Stack
from forerun.models.config import Config
from forerun.models.tensor_names import EMBEDDINGS, HEAD
from forerun.models.tensors import Checkpoint

_FINAL_NORM = "model.norm.weight"
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")


def matrix_shapes(config: Config) -> dict[str, dict[str, tuple[int, int]]]:
    """For each packed matrix, the checkpoint's tensors that it stacks."""
    shapes = {"embeddings": {EMBEDDINGS: (config.vocab_size, config.hidden_size)}}
    for layer in range(config.layers):
        for name, parts in _layer_matrices(config).items():
            shapes[f"{layer}.{name}"] = {_in_layer(layer, part): shape for part, shape in parts.items()}
    if not config.tied_embeddings:
        shapes["head"] = {HEAD: (config.vocab_size, config.hidden_size)}
    return shapes


def find_stacks(config: Config, checkpoint: Checkpoint) -> dict[str, Stack]:
    """Checks every tensor against the config, before any is read."""
    if HEAD in checkpoint.tensors:
        config = replace(config, tied_embeddings=False)
    shapes, vectors = matrix_shapes(config), _vector_sizes(config)
    stacks = {
        name: Stack([checkpoint.tensor(part, *shape) for part, shape in parts.items()], name in ("embeddings", "head"))
        for name, parts in shapes.items()
    }
    for name, size in vectors.items():
        checkpoint.tensor(name, size)
    known = {*vectors, *(part for parts in shapes.values() for part in parts)}
    for name in checkpoint.tensors:
        if name not in known:
            raise checkpoint.mismatch(f"{name!r:.100} has no place in the model")
    return stacks


def describe(
    program: _core.Program, config: Config, checkpoint: Checkpoint, matrices: Mapping[str, Sequence[_core.Matrix]]
) -> None:
    residual, normed, update = (program.buffer(config.hidden_size) for _ in range(3))
    qkv = program.buffer((config.heads + 2 * config.kv_heads) * config.head_dim)
    attended = program.buffer(config.heads * config.head_dim)
    gate_up, gated = program.buffer(2 * config.mlp_size), program.buffer(config.mlp_size)
    ropes = dict.fromkeys(layer.rope for layer in config.attention if layer.rope)
    rotations = {rope: program.rotation(rope.frequencies, rope.scale) for rope in ropes}
    epsilon, norm_offset = config.norm_epsilon, config.family.gemma and not checkpoint.is_gguf

    def norm_weight(name: str) -> list[float]:
        return list((checkpoint.tensors[name].read_floats() + np.float32(norm_offset)).tolist())

    def project(layer: int, name: str, source: int, out: int) -> None:
        program.multiply(matrices[f"{layer}.{name}"], source, out)
        if name in _biased(config):
            biases = (checkpoint.tensors[_in_layer(layer, part, "bias")] for part in _layer_matrices(config)[name])
            program.add_bias(np.concatenate([bias.read_floats() for bias in biases]).tolist(), out)

    def add_update(layer: int, norm: str | None) -> None:
        if norm:
            program.rms_norm(update, norm_weight(_in_layer(layer, norm)), epsilon, update)
        program.add(update, residual)

    (embeddings,), norms = matrices["embeddings"], _layer_norms(config)
    program.embed(embeddings, config.hidden_size**0.5 if config.family.gemma else 1, residual)
    for layer, (rope, window) in enumerate(config.attention):
        program.stage()
        program.rms_norm(residual, norm_weight(_in_layer(layer, norms["before_attention"])), epsilon, normed)
        project(layer, "qkv", normed, qkv)
        if config.family.head_norms:
            queries, keys = (norm_weight(_in_layer(layer, name)) for name in _HEAD_NORMS)
            program.norm_heads(qkv, queries * config.heads + keys * config.kv_heads, epsilon)
        if rope:
            program.rotate(qkv, config.heads + config.kv_heads, rotations[rope])
        program.attend(qkv, layer, config.heads, config.attention_scale, config.attention_cap, window, attended)
        if layer == config.layers - 1:
            program.keep_outputs([residual, attended])  # the other rows have left all they need in the cache
        project(layer, "mix", attended, update)
        add_update(layer, norms.get("after_attention"))

        program.stage()
        program.rms_norm(residual, norm_weight(_in_layer(layer, norms["before_mlp"])), epsilon, normed)
        project(layer, "gate_up", normed, gate_up)
        program.gate(gate_up, _core.Activation[config.activation], gated)
        project(layer, "down", gated, update)
        add_update(layer, norms.get("after_mlp"))
    program.stage()
    program.rms_norm(residual, norm_weight(_FINAL_NORM), epsilon, residual)  # in place, where a tap can read it
    program.head(matrices["head"][0] if "head" in matrices else embeddings, residual, config.logit_cap)


def _layer_matrices(config: Config) -> dict[str, dict[str, tuple[int, int]]]:
    hidden, mlp = config.hidden_size, config.mlp_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    gate_up = {"mlp.gate_proj": mlp, "mlp.up_proj": mlp}
    if config.family.fused:
        qkv, gate_up = {"self_attn.qkv_proj": sum(qkv.values())}, {"mlp.gate_up_proj": 2 * mlp}
    return {
        "qkv": {name: (size, hidden) for name, size in qkv.items()},
        "mix": {"self_attn.o_proj": (hidden, queries)},
        "gate_up": {name: (size, hidden) for name, size in gate_up.items()},
        "down": {"mlp.down_proj": (hidden, mlp)},
    }


def _layer_norms(config: Config) -> dict[str, str]:
    if not config.family.gemma:
        return {"before_attention": "input_layernorm", "before_mlp": "post_attention_layernorm"}
    return {
        "before_attention": "input_layernorm",
        "after_attention": "post_attention_layernorm",
        "before_mlp": "pre_feedforward_layernorm",
        "after_mlp": "post_feedforward_layernorm",
    }


def _biased(config: Config) -> list[str]:
    attention = ["qkv", "mix"] if config.attention_bias else ["qkv"] if config.family.qkv_bias else []
    return attention + ["gate_up", "down"] * config.mlp_bias


def _vector_sizes(config: Config) -> dict[str, int]:
    sizes = {(name, "weight"): config.hidden_size for name in _layer_norms(config).values()}
    sizes |= {(name, "weight"): config.head_dim for name in _HEAD_NORMS if config.family.head_norms}
    for name in _biased(config):
        sizes |= {(part, "bias"): shape[0] for part, shape in _layer_matrices(config)[name].items()}
    in_layers = {_in_layer(layer, *name): size for layer in range(config.layers) for name, size in sizes.items()}
    return {_FINAL_NORM: config.hidden_size, **in_layers}


def _in_layer(layer: int, name: str, kind: str = "weight") -> str:
    return f"model.layers.{layer}.{name}.{kind}"
