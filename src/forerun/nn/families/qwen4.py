"""Qwen4 and Qwen3.8-Flash-Next: Qwen3.5 with several residual streams, sparse attention and n-gram embeddings."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from forerun.errors import ForerunError, check_integer
from forerun.nn.decoder import Decoder
from forerun.nn.experts import MoE
from forerun.nn.families.qwen3_5 import LINEAR, Qwen3_5
from forerun.nn.families.qwen3_5_moe import Qwen3_5Moe
from forerun.nn.layers import Attention, Linear, Sublayer
from forerun.nn.ops import ConvSlot, KvSlot, NgramHash, NgramTable
from forerun.nn.recurrent import MOST_TAPS, Conv, GatedDeltaNet
from forerun.nn.rope import FULL, LONGEST_CONTEXT
from forerun.nn.settings import Settings
from forerun.nn.sparse_attention import IndexedAttention, Indexer
from forerun.nn.streams import HyperConnection, NgramEmbedding, StreamDecoder, StreamMixer, StreamNorm
from forerun.nn.weights import Part

_INDEXED = "indexed_attention"
_USUAL_GROUP_SIZE = 4
_GGUF_TABLE = "per_layer_token_embd.weight"
_GGUF_HASH_KEYS = ("ple.layer_multipliers", "ple.head_vocab_sizes", "ple.head_offsets")  # in NgramHash's order
_GGUF_MIXER = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
_GGUF_CONNECTION = {**_GGUF_MIXER, "block_inject_weight": "inject"}
# The gguf package does not know this architecture.
_GGUF_MODULES = {
    **{f"model.hyper_connection_mixer.{ours}": f"output_hc_{theirs}" for ours, theirs in _GGUF_MIXER.items()},
    **{f"attn_hyper_connection.{ours}": f"hc_attn_{theirs}" for ours, theirs in _GGUF_CONNECTION.items()},
    **{f"mlp_hyper_connection.{ours}": f"hc_ffn_{theirs}" for ours, theirs in _GGUF_CONNECTION.items()},
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    "ple.key_proj": "ple_key",
    "ple.value_proj": "ple_value",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.indexer.q_proj": "indexer.q_proj",
    "self_attn.indexer.k_proj": "indexer.k_proj",
    "self_attn.indexer.q_layernorm": "indexer.q_norm",
    "self_attn.indexer.k_layernorm": "indexer.k_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


class Qwen4(Qwen3_5):
    model_type = "qwen4_text"
    outer_model_types: ClassVar[tuple[str, ...]] = ("qwen4",)
    keys: ClassVar[tuple[str, ...]] = (
        *Qwen3_5.keys,
        *("hc_count", "hc_lowrank", "output_gate_type"),
        *("indexer_n_heads", "indexer_kv_heads", "indexer_head_dim", "indexer_budget", "indexer_compress_ratio"),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen3_5.defaults,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 1,
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 16,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": _USUAL_GROUP_SIZE,
    }
    gguf_architecture: ClassVar[str | None] = None

    def decoder(self) -> Decoder:
        return StreamDecoder(
            embedding=self.embedding(),
            layers=[self.layer(f"model.layers.{index}", index) for index in range(self.layers)],
            norm=self.stream_mixer("model.hyper_connection_mixer"),
            head=self.head(),
            streams=self.streams,
        )

    def layer(self, name: str, index: int) -> list[Sublayer]:
        first = self.connection(f"{name}.attn_hyper_connection", self.mixer(name, index))
        first.ngrams = self.ngram_embedding(f"{name}.ple", index)
        return [first, self.connection(f"{name}.mlp_hyper_connection", self.feed_forward(name, index))]

    def ngram_embedding(self, name: str, index: int) -> NgramEmbedding | None:
        return None

    def connection(self, name: str, body: Sublayer) -> HyperConnection:
        inject = Linear(f"{name}.block_inject_weight", self.streams * self.hidden_size, self.streams, keeps_type=True)
        return HyperConnection(mixer=self.stream_mixer(name), inject=inject, body=body)

    def stream_mixer(self, name: str) -> StreamMixer:
        return StreamMixer(name, self.streams, self.hidden_size, self.settings.size("hc_lowrank"), self.epsilon)

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        return IndexedAttention(**vars(super().attention(name, index, inputs)), indexer=self.indexer(f"{name}.indexer"))

    def indexer(self, name: str) -> Indexer:
        settings, rope = self.settings, self.ropes[FULL]
        settings.size("indexer_kv_heads", 1, most=1)
        head_dim = check_integer("indexer_head_dim", settings.get("indexer_head_dim"), 2 * len(rope.frequencies), 4096)
        query_width = settings.size("indexer_n_heads", most=1024) * head_dim
        group_size = settings.size("indexer_compress_ratio", most=MOST_TAPS)
        top_k, rest = divmod(settings.size("indexer_budget", most=LONGEST_CONTEXT), group_size)
        if rest:
            raise ForerunError("indexer_budget must be a multiple of indexer_compress_ratio")
        stacked = Part(f"{name}.index_qk_proj.weight", (query_width + head_dim, self.hidden_size))

        def projection(part: str, rows: range) -> Linear:
            """It is never quantised, since a small error can choose other tokens."""
            linear = Linear(f"{name}.{part}", self.hidden_size, len(rows), keeps_type=True)
            linear.weight = replace(linear.weight, parts=(stacked._replace(rows=rows),))
            return linear

        return Indexer(
            q_proj=projection("q_proj", range(query_width)),
            k_proj=projection("k_proj", range(query_width, query_width + head_dim)),
            q_norm=self.norm(f"{name}.q_layernorm", head_dim),
            k_norm=self.norm(f"{name}.k_layernorm", head_dim),
            rope=rope,
            recent_keys=ConvSlot(name, head_dim, group_size),
            slot=KvSlot(name, 1, head_dim),
            top_k=top_k,
        )

    def delta_net(self, name: str) -> GatedDeltaNet:
        gate = self.settings.get("output_gate_type") or "silu"
        if gate not in ("silu", "sigmoid"):
            raise self.settings.unsupported("output_gate_type")
        return replace(super().delta_net(name), output_gate="silu" if gate == "silu" else "sigmoid")

    @cached_property
    def streams(self) -> int:
        return check_integer("hc_count", self.settings.get("hc_count"), 2, 16)

    @cached_property
    def layer_types(self) -> list[str]:
        kinds = self.settings.per_layer("layer_types", self.usual_layer_types(), (FULL, _INDEXED, LINEAR))
        return [FULL if kind == _INDEXED else kind for kind in kinds]


class Qwen4Moe(Qwen4, Qwen3_5Moe):
    model_type = "qwen4_moe_text"
    outer_model_types: ClassVar[tuple[str, ...]] = ("qwen4_moe",)
    keys: ClassVar[tuple[str, ...]] = (
        *Qwen4.keys,
        *Qwen3_5Moe.keys,
        *("norm_topk_prob", "ple_layer_ids", "ple_embed_dim", "ple_conv_kernel_size"),
        *("ngram_size", "heads_per_ngram", "eos_token_id"),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen3_5Moe.defaults,
        **Qwen4.defaults,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "indexer_n_heads": 4,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
    }

    def feed_forward(self, layer: str, index: int) -> MoE:
        moe = super().feed_forward(layer, index)
        routing = moe.experts.routing._replace(renormalise=self.settings.flag("norm_topk_prob"))
        return replace(moe, experts=moe.experts._replace(routing=routing))

    def ngram_embedding(self, name: str, index: int) -> NgramEmbedding | None:
        if index not in self.ngram_layers:
            return None
        table = self.ngram_table(f"{name}.ple_embedding")
        all_streams = self.streams * self.hidden_size
        taps = self.settings.size("ple_conv_kernel_size", most=MOST_TAPS)

        def norm(part: str) -> StreamNorm:
            return StreamNorm(f"{name}.{part}", self.streams, self.hidden_size, self.epsilon)

        return NgramEmbedding(
            table=table,
            key_proj=Linear(f"{name}.key_proj", table.width, all_streams),
            value_proj=Linear(f"{name}.value_proj", table.width, self.hidden_size),
            key_norm=norm("norm_key"),
            query_norm=norm("norm_query"),
            conv_norm=norm("norm_conv"),
            conv=Conv(f"{name}.conv1d", all_streams, taps, dilation=table.longest),
        )

    def ngram_table(self, name: str) -> NgramTable:
        settings = self.settings
        ends = settings.get("eos_token_id")
        end_token = ends[0] if isinstance(ends, list) and ends else ends
        table = NgramTable(
            name,
            longest=check_integer("ngram_size", settings.get("ngram_size"), 2, 16),
            heads_per_ngram=settings.size("heads_per_ngram", most=64),
            width=settings.size("ple_embed_dim", self.hidden_size),
            end_token=check_integer("eos_token_id", end_token, 0, 2**31),
            hash=settings.get("ngram_hash"),
        )
        if table.width % table.heads:
            raise ForerunError("ple_embed_dim must be a multiple of (ngram_size - 1) * heads_per_ngram")
        return table

    @cached_property
    def ngram_layers(self) -> set[int]:
        """The config counts them from 1."""
        listed = self.settings.get("ple_layer_ids") or []
        return {number - 1 for number in _integers("ple_layer_ids", listed, 1, self.layers)}


class Qwen4Exp(Qwen4Moe):
    """The same network, under the name that Qwen3.8-Flash-Next and llama.cpp give it."""

    model_type = "qwen4_exp_text"
    outer_model_types: ClassVar[tuple[str, ...]] = ("qwen4_exp",)
    gguf_architecture = "qwen4exp"
    gguf_keys: ClassVar[Mapping[str, str]] = {
        **Qwen3_5Moe.gguf_keys,
        "hyper_connection.count": "hc_count",
        "hyper_connection.low_rank": "hc_lowrank",
        "attention.indexer.head_count": "indexer_n_heads",
        "attention.indexer.key_length": "indexer_head_dim",
        "attention.indexer.top_k": "indexer_budget",
        "ple.ngram_size": "ngram_size",
        "ple.heads_per_ngram": "heads_per_ngram",
        "ple.conv_kernel": "ple_conv_kernel_size",
        "ple.eos_token_id": "eos_token_id",
        "ple.image_token_id": "image_token_id",  # which stands for an image's rows, so not in a text
        "embedding_length_per_layer_input": "ple_head_dim",  # the table's shape says the same
        **{key: key for key in ("attention.compress_ratios", "ple.layers", *_GGUF_HASH_KEYS)},
    }
    gguf_tensors: ClassVar[Mapping[str, str]] = {
        **{f"{ours}.weight": f"{theirs}.weight" for ours, theirs in _GGUF_MODULES.items()},
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
    }

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        super().settings_from_gguf(settings, header)
        settings["output_gate_type"] = "sigmoid"

        def listed(key: str, most: int) -> tuple[int, ...]:
            return _integers(key, header.get(key, []), 0, most)

        # Linear layers have 0. So do all layers, if the converter read transformers' newer name for the others.
        group_sizes = set(listed("attention.compress_ratios", MOST_TAPS)) - {0}
        if len(group_sizes) > 1:
            raise settings.unsupported("attention.compress_ratios")
        settings["indexer_compress_ratio"] = max(group_sizes, default=_USUAL_GROUP_SIZE)

        if layers := listed("ple.layers", settings["num_hidden_layers"] - 1):
            if len(layers) > 1:
                raise settings.unsupported("ple.layers")
            hashing = NgramHash(*(listed(key, 2**63 - 1) for key in _GGUF_HASH_KEYS))
            if _GGUF_TABLE not in settings["tensor_shapes"]:
                raise ForerunError(f"it lacks the n-gram table {_GGUF_TABLE}: choose another file")
            width = len(hashing.sizes) * settings["tensor_shapes"][_GGUF_TABLE][-1]
            settings.update(ple_layer_ids=[layers[0] + 1], ngram_hash=hashing, ple_embed_dim=width)

    def tensor_name(self, stored: str) -> str | None:
        if stored == _GGUF_TABLE and self.ngram_layers:
            return f"model.layers.{min(self.ngram_layers)}.ple.ple_embedding.ngram_embedding.weight"
        return stored


def _integers(key: str, values: object, low: int, high: int) -> tuple[int, ...]:
    if not isinstance(values, list):
        raise ForerunError(f"{key} must be a list, not {values!r:.60}")
    return tuple(check_integer(f"each of {key}", value, low, high) for value in values)
