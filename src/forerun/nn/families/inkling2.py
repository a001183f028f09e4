"""Inkling 2, and the kind that runs its middle layers several times. Their layers are in nn/inkling2.py."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from forerun.errors import ForerunError, check_integer, check_number
from forerun.nn.decoder import EMBEDDINGS, HEAD
from forerun.nn.experts import MoE, count_and_top_k, router
from forerun.nn.families.llama import Llama
from forerun.nn.inkling2 import (
    AttentionStage,
    ConvolvedProjection,
    DepthDecoder,
    DynamicallyConvolvedProjection,
    ExpertStage,
    Input,
    L2Clip,
    LogScale,
    MessageGate,
    NormedEmbedding,
    RelativeAttention,
    RelativeBias,
    ShortConv,
)
from forerun.nn.layers import Embedding, Head, Linear, Sublayer, WeightlessNorm
from forerun.nn.ops import ConvSlot, Experts, Gating, KvSlot, Routing, Scoring
from forerun.nn.rope import FULL, LONGEST_CONTEXT, SLIDING
from forerun.nn.settings import Settings
from forerun.nn.weights import Part, Weight

# From a published config's key to transformers' own. Where a config has both, the first holds.
_OTHER_NAMES = {
    "intermediate_size": "moe_intermediate_size",
    "model_max_length": "max_position_embeddings",
    "num_local_experts": "n_routed_experts",
    "routed_scaling_factor": "route_scale",
    "sconv_kernel_size": "conv_kernel_size",
    "sliding_window": "sliding_window_size",
}
_LOOP_CONFIG = {
    "core_start": "loop_layer_index_start",
    "core_end": "loop_layer_index_end",
    "num_passes": "loop_num_passes",
    "gate_rank": "loop_gate_rank",
}
_LAYER_TYPES = {"hybrid": FULL, "hybrid_sliding": SLIDING, FULL: FULL, SLIDING: SLIDING}
_FULL_LAYER_PERIOD = 6
_MOST_LAYERS = 512  # with each pass counted. Like the next, it keeps a damaged config from building a huge graph.
_MOST_BLOCKS = 32

# A layer's four inputs, in the order of a GGUF file's message queries, by their published and their GGUF names.
_INPUTS = {"attn": "q", "k": "k", "v": "v", "mlp": "ffn"}
_PADDED_EMBEDDINGS = "model.embed.weight"
_PADDED_HEAD = "model.unembed.weight"
_MESSAGE_QUERIES = "model.middle_cycle_cross_pass_queries"  # two rows for each looped layer: "attn" and "mlp"
_KV_MESSAGE_QUERIES = "model.middle_cycle_cross_pass_kv_queries"  # likewise "k" and "v"
_DEPTH_QUERY = re.compile(r"model\.attn_res\.(attn|mlp)_queries\.(\d{1,6})")
_UNSLOTH_GATE = re.compile(r"(?<=\.loop_)(attn|k|v|mlp)(?=_(down|gain|forget)\.)")
_OF_MESSAGES = re.compile(r"\.controllers\.|_cross_pass_|\bloop_")


class Inkling2(Llama):
    model_type = "inkling2_text"
    outer_model_types = ("inkling2",)
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 201024,
        "unpadded_vocab_size": 200058,
        "hidden_size": 4608,
        "num_hidden_layers": 48,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "swa_num_attention_heads": 48,
        "swa_num_key_value_heads": 8,
        "swa_head_dim": 128,
        "sliding_window_size": 1024,
        "max_position_embeddings": 2**20,
        "d_rel": 16,
        "rel_extent": 1024,
        "log_scaling_n_floor": 128000,
        "log_scaling_alpha": 0.1,
        "qk_l2_clip_threshold": 512**0.5,
        "rel_l2_clip_threshold": 8.0,
        "conv_kernel_size": 4,
        "n_layers_per_attn_res_block": 6,
        "moe_intermediate_size": 2304,
        "n_routed_experts": 384,
        "num_experts_per_tok": 8,
        "scoring_func": "sigmoid",
        "route_scale": 8.0,
        "mlp_gate_softcap": 4.0,
        "mlp_up_softcap": 25.0,
        "final_logit_softcapping": 30.0,
    }
    keys: ClassVar[tuple[str, ...]] = (*defaults, *_OTHER_NAMES, "local_layer_ids")

    gguf_architecture = "inkling2"
    gguf_interleaves_rope = False
    gguf_keys: ClassVar[Mapping[str, str]] = {
        "vocab_size_unpadded": "unpadded_vocab_size",
        "attention.key_length_swa": "swa_head_dim",
        "attention.value_length_swa": "swa_value_dim",  # the tensors' shapes say the same
        "attention.relative_length": "d_rel",
        "attention.relative_extent": "rel_extent",
        "attention.log_scale_floor": "log_scaling_n_floor",
        "attention.log_scale_alpha": "log_scaling_alpha",
        "attention.qk_clip": "qk_l2_clip_threshold",
        "attention.relative_clip": "rel_l2_clip_threshold",
        "shortconv.l_cache": "conv_kernel_size",
        "attn_res.block_size": "n_layers_per_attn_res_block",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_weights_scale": "route_scale",
        "activation.situ_beta": "mlp_gate_softcap",
        "activation.situ_linear_beta": "mlp_up_softcap",
        # Unsloth's files of a looped model have this architecture too.
        "num_loops": "loop_num_passes",
        "loop.core_start": "loop_layer_index_start",
        "loop.core_end": "loop_layer_index_end",
        "loop.gate_rank": "loop_gate_rank",
    }
    gguf_tensors: ClassVar[Mapping[str, str]] = {
        "model.embed_norm.weight": "token_embd_norm.weight",
        "model.attn_res.output_query": "output_res_query.weight",
        _MESSAGE_QUERIES: "loop_res_query.weight",
        _KV_MESSAGE_QUERIES: "loop_kv_res_query.weight",
        "message_queries": "loop_msg_query.weight",
        "attn_query": "attn_res_query.weight",
        "attn_norm.weight": "attn_norm.weight",
        **{f"{part}_input_norm.weight": f"attn_{part}_inp_norm.weight" for part in "qkv"},
        "attn.wq_du.weight": "attn_q.weight",
        "attn.wk_dv.weight": "attn_k.weight",
        "attn.wv_dv.weight": "attn_v.weight",
        "attn.wr_du.weight": "attn_rel.weight",
        "attn.wo_ud.weight": "attn_output.weight",
        "attn.gate_attn.weight": "attn_gate.weight",
        "attn.attn_sink_proj.weight": "attn_sink_proj.weight",
        "attn.q_l2_clip.scale": "attn_q_clip.weight",
        "attn.rel_l2_clip.scale": "attn_rel_clip.weight",
        "attn.rel_logits_proj.weight": "attn_rel_bias.weight",
        **{f"attn.{part}_sconv.weight": f"attn_{part}_conv.weight" for part in "kv"},
        **{f"attn.{part}_sconv.weight_proj": f"attn_{part}_conv_proj.weight" for part in "kv"},
        "attn_sconv.weight": "attn_post_conv.weight",
        "mlp_query": "ffn_res_query.weight",
        "mlp_norm.weight": "ffn_norm.weight",
        "mlp.gate.weight": "ffn_gate_inp.weight",
        "mlp.gate.bias": "exp_probs_b.bias",
        "mlp.experts.w13_scale": "ffn_gate_up_exps.scale",
        "mlp.experts.w2_scale": "ffn_down_exps.scale",
        "mlp_sconv.weight": "ffn_post_conv.weight",
        **{
            f"controllers.{published}.{part}_weight": f"loop_{in_gguf}_ctrl_{part}.weight"
            for published, in_gguf in _INPUTS.items()
            for part in ("down", "gain", "forget")
        },
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        renamed = {usual: config[other] for other, usual in _OTHER_NAMES.items() if other in config}
        config = {**self.defaults, **config, **renamed}
        super().__init__({**config, "intermediate_size": config["moe_intermediate_size"]})
        settings = self.settings
        if settings["scoring_func"] != "sigmoid":
            raise settings.unsupported("scoring_func")
        # Checkpoints pad both tables with rows that are no token's.
        self.padded_vocab_size = self.vocab_size
        self.vocab_size = settings.size("unpadded_vocab_size", most=self.padded_vocab_size)
        self.taps = check_integer("conv_kernel_size", settings["conv_kernel_size"], 2, 16)
        check_integer("num_hidden_layers", self.layers, 1, _MOST_LAYERS)
        fewest = -(-self.layers // _MOST_BLOCKS)
        self.block_size = check_integer("n_layers_per_attn_res_block", settings["n_layers_per_attn_res_block"], fewest)

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        if "num_loops" in header:  # then block_count counts a layer in each pass
            looped = settings.size("loop_layer_index_end") - settings.size("loop_layer_index_start")
            settings["num_hidden_layers"] -= (settings.size("loop_num_passes") - 1) * looped
            settings["model_type"] = Inkling2Loop.model_type
        kinds = settings.get("layer_types") or []
        for key, setting in (("head_count", "num_attention_heads"), ("head_count_kv", "num_key_value_heads")):
            counts = header.get(f"attention.{key}")
            by_kind = dict(zip(kinds, counts, strict=False)) if isinstance(counts, list) else {FULL: counts}
            settings[setting] = by_kind.get(FULL, by_kind.get(SLIDING))
            settings[f"swa_{setting}"] = by_kind.get(SLIDING, settings[setting])

    def tensor_name(self, stored: str) -> str | None:
        name = re.sub(r"^model\.llm\.", "model.", stored)
        if query := _DEPTH_QUERY.fullmatch(name):
            first_layer = 1 if query[1] == "attn" else 0
            return f"model.layers.{first_layer + int(query[2])}.{query[1]}_query"
        return {"token_embd.weight": _PADDED_EMBEDDINGS, "output.weight": _PADDED_HEAD}.get(name, name)

    def decoder(self) -> DepthDecoder:
        return DepthDecoder(
            embedding=self.embedding(),
            layers=[self.visit(index, loop_pass) for index, loop_pass in self.visits()],
            final_query=Weight("model.attn_res.output_query", (self.hidden_size,)),
            norm=self.norm("model.norm"),
            head=self.head(),
        )

    def visits(self) -> list[tuple[int, int]]:
        """Each layer that a token goes through, and in which pass."""
        return [(index, 0) for index in range(self.layers)]

    def context(self) -> int:
        return min(self.stated_context, LONGEST_CONTEXT)

    def embedding(self) -> Embedding:
        embedding = NormedEmbedding(EMBEDDINGS, self.vocab_size, self.hidden_size, self.norm("model.embed_norm"))
        embedding.weight = self._unpadded(embedding.weight, _PADDED_EMBEDDINGS)
        return embedding

    def head(self) -> Head:
        head = Head(HEAD, self.vocab_size, self.hidden_size, cap=self._positive("final_logit_softcapping"))
        head.weight = self._unpadded(head.weight, _PADDED_HEAD)
        return head

    def visit(self, index: int, loop_pass: int) -> list[Sublayer]:
        name = f"model.layers.{index}"
        state = f"{name}.pass.{loop_pass}"
        *attention_gates, expert_gate = self.message_gates(index) if loop_pass else [None] * len(_INPUTS)
        if self.layer_types[index] == SLIDING:
            queries = [Weight(f"{name}.attn_query", (self.hidden_size,))] * 3
            norms = [self.norm(f"{name}.attn_norm")] * 3
        else:
            queries = [
                Weight(f"{name}.attn_query.{row}", (self.hidden_size,), parts=(self.row(f"{name}.attn_query", row, 3),))
                for row in range(3)
            ]
            norms = [self.norm(f"{name}.{part}_input_norm") for part in "qkv"]
        attention = AttentionStage(
            inputs=[
                Input(query if index else None, gate, norm)
                for query, gate, norm in zip(queries, attention_gates, norms, strict=True)
            ],
            attention=self._attention(f"{name}.attn", state, self.layer_types[index] == SLIDING),
            conv=ShortConv(f"{name}.attn_sconv", ConvSlot(f"{state}.attn", self.hidden_size, self.taps)),
            starts_block=index % self.block_size == 0,
        )
        experts = ExpertStage(
            input=Input(Weight(f"{name}.mlp_query", (self.hidden_size,)), expert_gate, self.norm(f"{name}.mlp_norm")),
            experts=self.feed_forward(name, index),
            conv=ShortConv(f"{name}.mlp_sconv", ConvSlot(f"{state}.mlp", self.hidden_size, self.taps)),
        )
        return [attention, experts]

    def message_gates(self, index: int) -> list[MessageGate]:
        """For each of a looped layer's inputs."""
        raise NotImplementedError

    def row(self, name: str, row: int, rows: int) -> Part:
        """One query of several that share a tensor."""
        return Part(name, (rows, self.hidden_size), range(row, row + 1))

    def feed_forward(self, layer: str, index: int) -> MoE:
        name = f"{layer}.mlp.experts"
        count, top_k = count_and_top_k(self.settings, "n_routed_experts")
        inner, width = self.mlp_size, self.hidden_size

        def half(projection: str, number: int) -> Weight:
            both = count, 2 * inner, width
            published = Part(f"{name}.w13_weight", both, range(number, 2 * inner, 2))
            in_gguf = Part(f"{name}.gate_up_proj.weight", both, range(number * inner, (number + 1) * inner))
            return Weight(f"{name}.{projection}.weight", (count, inner, width), parts=(published, in_gguf))

        def scales(matrix: str, in_gguf: str) -> Weight | None:
            """A GGUF file may keep the factor that NVFP4 has for each expert."""
            is_stored = f"blk.{index}.{in_gguf}.scale" in self.settings.get("tensor_shapes", ())
            return Weight(f"{name}.{matrix}_scale", (count,)) if is_stored else None

        down = Part(f"{name}.w2_weight", (count, width, inner))
        gate_cap, value_cap = self._positive("mlp_gate_softcap"), self._positive("mlp_up_softcap")
        experts = Experts(
            gate=half("gate_proj", 0),
            up=half("up_proj", 1),
            down=Weight(f"{name}.down_proj.weight", down.shape, parts=(down,)),
            routing=Routing(top_k, is_sigmoid=True, epsilon=1e-20, scale=self._positive("route_scale")),
            gating=Gating("silu", gate_cap=gate_cap, value_cap=value_cap),
            selection_bias=Weight(f"{layer}.mlp.gate.bias", (count,)),
            input_scales=scales("w13", "ffn_gate_up_exps"),
            scales=scales("w2", "ffn_down_exps"),
        )
        return MoE(router=router(f"{layer}.mlp.gate", width, count), experts=experts)

    def window(self) -> int:
        return self.settings.size("sliding_window_size", most=2**16)

    def slides(self, index: int) -> bool:
        listed = self.settings.get("local_layer_ids")
        return index in listed if isinstance(listed, list) else (index + 1) % _FULL_LAYER_PERIOD != 0

    @cached_property
    def layer_types(self) -> list[str]:
        usual = [SLIDING if self.slides(index) else FULL for index in range(self.layers)]
        return [_LAYER_TYPES[kind] for kind in self.settings.per_layer("layer_types", usual, tuple(_LAYER_TYPES))]

    def _attention(self, name: str, state: str, is_sliding: bool) -> RelativeAttention:
        settings, width = self.settings, self.hidden_size
        prefix = "swa_" if is_sliding else ""
        heads = settings.size(f"{prefix}num_attention_heads", most=1024)
        kv_heads = settings.size(f"{prefix}num_key_value_heads", most=1024)
        head_dim = settings.size(f"{prefix}head_dim", most=4096)
        if heads % kv_heads:
            raise ForerunError(f"{prefix}num_attention_heads must be a multiple of {prefix}num_key_value_heads")
        relative_dim = settings.size("d_rel", most=4096)
        alpha = check_number("log_scaling_alpha", settings["log_scaling_alpha"], 0, 1e3)
        log_scale = None if is_sliding else LogScale(self._positive("log_scaling_n_floor"), alpha)

        def convolved(part: str) -> Sublayer:
            projection = Linear(f"{name}.w{part}_dv", width, kv_heads * head_dim)
            slot = ConvSlot(f"{state}.{part}", kv_heads * head_dim, self.taps)
            if is_sliding:
                return ConvolvedProjection(projection, ShortConv(f"{name}.{part}_sconv", slot))
            return DynamicallyConvolvedProjection(projection, f"{name}.{part}_sconv", slot, kv_heads, width)

        def scaled_clip(part: str, size: int, limit_key: str) -> L2Clip:
            weight = Weight(f"{name}.{part}_l2_clip.scale", (heads, size))
            return L2Clip(size, self._positive(limit_key), weight, log_scale)

        return RelativeAttention(
            q_proj=Linear(f"{name}.wq_du", width, heads * head_dim),
            k_proj=convolved("k"),
            v_proj=convolved("v"),
            o_proj=Linear(f"{name}.wo_ud", heads * head_dim, width),
            q_norm=scaled_clip("q", head_dim, "qk_l2_clip_threshold"),
            k_norm=L2Clip(head_dim, self._positive("qk_l2_clip_threshold")),
            v_norm=WeightlessNorm(head_dim, self.epsilon),
            gate=Linear(f"{name}.gate_attn", width, heads * head_dim),
            sink_proj=Linear(f"{name}.attn_sink_proj", width, heads, keeps_type=True),
            bias=RelativeBias(
                Linear(f"{name}.wr_du", width, heads * relative_dim),
                scaled_clip("rel", relative_dim, "rel_l2_clip_threshold"),
                f"{name}.rel_logits_proj",
                extent=self.window() if is_sliding else settings.size("rel_extent", most=2**16),
            ),
            heads=heads,
            slot=KvSlot(state, kv_heads, head_dim),
            rope=None,
            scoring=Scoring(head_dim**-0.5, window=self.window() if is_sliding else 0),
        )

    def _unpadded(self, table: Weight, stored: str) -> Weight:
        tokens = Part(stored, (self.padded_vocab_size, self.hidden_size), range(self.vocab_size))
        return replace(table, parts=(tokens,))

    def _positive(self, key: str) -> float:
        return check_number(key, self.settings[key], 1e-6, 1e9)


class Inkling2Loop(Inkling2):
    model_type = "inkling2_loop_text"
    outer_model_types = ("inkling2_loop",)
    defaults: ClassVar[Mapping[str, Any]] = {
        **Inkling2.defaults,
        "hidden_size": 2304,
        "num_hidden_layers": 24,
        "num_attention_heads": 24,
        "swa_num_attention_heads": 24,
        "log_scaling_n_floor": 8192,
        "moe_intermediate_size": 1152,
        "n_routed_experts": 128,
        "loop_layer_index_start": 6,
        "loop_layer_index_end": 18,
        "loop_num_passes": 3,
        "loop_gate_rank": 64,
    }
    keys = (*Inkling2.keys, "loop_config", *_LOOP_CONFIG.values())

    gguf_architecture = "inkling2_loop"
    gguf_keys: ClassVar[Mapping[str, str]] = {
        **Inkling2.gguf_keys,
        "loop.start": "loop_layer_index_start",
        "loop.end": "loop_layer_index_end",
        "loop.count": "loop_num_passes",
        "loop.varying": "is_varloop",  # it says only that the model was trained with other counts too
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        loop = config.get("loop_config") or {}
        if not isinstance(loop, Mapping):
            raise ForerunError(f"loop_config must be an object, not {loop!r:.60}")
        super().__init__({**config, **{usual: loop[key] for key, usual in _LOOP_CONFIG.items() if key in loop}})
        start = self.settings.size("loop_layer_index_start", most=self.layers)
        end = self.settings.size("loop_layer_index_end", most=self.layers)
        if start >= end or start % self.block_size or end % self.block_size:
            raise ForerunError(f"the loop over layers {start} to {end} must be whole blocks of {self.block_size}")
        self.looped = range(start, end)
        self.passes = self.settings.size("loop_num_passes", most=1 + (_MOST_LAYERS - self.layers) // len(self.looped))

    def tensor_name(self, stored: str) -> str | None:
        if self.passes == 1 and _OF_MESSAGES.search(stored):
            return None
        return super().tensor_name(_UNSLOTH_GATE.sub(lambda found: f"{_INPUTS[found[0]]}_ctrl", stored))

    def decoder(self) -> DepthDecoder:
        starts = [at for at, (index, _) in enumerate(self.visits()) if index == self.looped.start]
        return replace(super().decoder(), pass_starts=starts)

    def visits(self) -> list[tuple[int, int]]:
        once = super().visits()
        again = [(index, loop_pass) for loop_pass in range(1, self.passes) for index in self.looped]
        return [*once[: self.looped.stop], *again, *once[self.looped.stop :]]

    def message_gates(self, index: int) -> list[MessageGate]:
        name = f"model.layers.{index}"
        first, rows = 2 * self.looped.index(index), 2 * len(self.looped)
        published = {
            "attn": self.row(_MESSAGE_QUERIES, first, rows),
            "k": self.row(_KV_MESSAGE_QUERIES, first, rows),
            "v": self.row(_KV_MESSAGE_QUERIES, first + 1, rows),
            "mlp": self.row(_MESSAGE_QUERIES, first + 1, rows),
        }
        rank = self.settings.size("loop_gate_rank")
        gates = []
        for number, part in enumerate(_INPUTS):
            in_gguf = self.row(f"{name}.message_queries", number, len(_INPUTS))
            query = Weight(f"{name}.message_queries.{part}", (self.hidden_size,), parts=(published[part], in_gguf))
            gates.append(MessageGate(f"{name}.controllers.{part}", query, rank, self.epsilon))
        return gates
