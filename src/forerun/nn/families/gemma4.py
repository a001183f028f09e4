"""Gemma 4's text models, whose layers with full attention have larger heads than those with a window.

E2B and E4B add per-layer embeddings, and their last layers share the KV of earlier ones. The larger models take their
full layers' values from the key projection, and 26B-A4B has experts beside each dense MLP.
"""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from forerun.errors import ForerunError, check_integer
from forerun.nn.decoder import Decoder
from forerun.nn.experts import count_and_top_k, gated_experts, router
from forerun.nn.families.gemma2 import Gemma2
from forerun.nn.gemma4_layers import LayerEnd, MLPAndExperts, PerLayerDecoder, PerLayerEmbedding, PerLayerInput
from forerun.nn.layers import Attention, Embedding, Linear, Residual, RMSNorm, Sublayer, WeightlessNorm
from forerun.nn.ops import Gating, KvSlot, Routing, Scoring
from forerun.nn.rope import FULL, LONGEST_CONTEXT, SLIDING, Rope, as_object, completed, parse_rope
from forerun.nn.settings import Settings
from forerun.nn.weights import Weight

_USUAL_ROPES = {
    FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
}
_KV_TENSOR = re.compile(r"(layers|blk)\.(?P<layer>\d{1,6})\.(self_attn\.|attn_)[kv](_proj|_norm)?\.")
_DENSE_KEYS = (
    *("hidden_activation", "attention_bias", "final_logit_softcapping", "global_head_dim"),
    *("attention_k_eq_v", "num_global_key_value_heads", "num_kv_shared_layers", "use_double_wide_mlp"),
)


class KvHeads(NamedTuple):
    heads: int
    head_dim: int


class Gemma4(Gemma2):
    model_type = "gemma4_text"
    outer_model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    keys: ClassVar[tuple[str, ...]] = (
        *_DENSE_KEYS,
        *("hidden_size_per_layer_input", "vocab_size_per_layer_input"),
        *("enable_moe_block", "num_experts", "top_k_experts", "moe_intermediate_size"),
    )
    defaults = {
        **Gemma2.defaults,
        "vocab_size": 2**18,
        "num_hidden_layers": 30,
        "max_position_embeddings": 2**17,
        "sliding_window": 512,
        "sliding_window_pattern": 6,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 2**18,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    gguf_architecture = "gemma4"
    gguf_keys = {
        "attention.key_length_swa": "sliding_head_dim",
        "attention.value_length_swa": "sliding_value_dim",
        "rope.dimension_count_swa": "sliding_rotary_dim",
        "rope.freq_base_swa": "sliding_rope_theta",
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "expert_count": "num_experts",
        "expert_used_count": "top_k_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    gguf_tensors = {
        "layer_scalar": "layer_output_scale.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        # Other families leave these two to PyTorch. Here, only the tokens of an image see later ones.
        usual = {**config, "per_layer_config": None}
        if config.get("use_bidirectional_attention") == "vision":
            del usual["use_bidirectional_attention"]
        super().__init__(usual)
        settings = self.settings
        if settings.get("attn_logit_softcapping"):
            raise settings.unsupported("attn_logit_softcapping")
        self.first_shared_layer = self.layers - _count(settings, "num_kv_shared_layers", most=self.layers - 1)
        if set(self.layer_types[: self.first_shared_layer]) != set(self.layer_types):
            raise ForerunError("num_kv_shared_layers must leave a layer of each type with KV of its own")
        self.per_layer_size = _count(settings, "hidden_size_per_layer_input", most=2**20 // self.layers)
        if "per_layer_config" in config:
            settings["per_layer_config"] = config["per_layer_config"]
            self.kv_heads_by_type = self._listed_kv_heads()
        else:
            self.kv_heads_by_type = self._global_kv_heads()

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        for key in ("attention.key_length_swa", "attention.sliding_window", "rope.freq_base"):
            if key not in header:  # no default would suit every model
                raise ForerunError(f"it lacks the key gemma4.{key}: choose a file that llama.cpp converted")
        if len(settings.get("layer_types", ())) != settings["num_hidden_layers"]:
            raise ForerunError("attention.sliding_window_pattern must list every layer: choose another file")
        _heads_from_gguf(settings)
        _mlp_size_from_gguf(settings)
        settings["rope_parameters"] = {
            FULL: settings.pop("rope_scaling"),
            SLIDING: {"rope_theta": settings.get("sliding_rope_theta", 1e4)},
        }
        shapes = settings["tensor_shapes"]
        first_full = [*settings["layer_types"], FULL].index(FULL)
        settings["attention_k_eq_v"] = not any(
            f"blk.{first_full}.attn_{part}.weight" in shapes for part in ("v", "qkv")
        )
        settings["enable_moe_block"] = bool(settings.get("num_experts"))
        settings.setdefault("hidden_size_per_layer_input", 0)
        if table := shapes.get("per_layer_token_embd.weight"):
            settings["vocab_size_per_layer_input"] = table[0]

    def tensor_name(self, stored: str) -> str | None:
        """The first checkpoints have key and value weights even for the layers that share KV."""
        of_kv = _KV_TENSOR.search(stored)
        return None if of_kv and self.first_shared_layer <= int(of_kv["layer"]) < self.layers else stored

    def decoder(self) -> Decoder:
        decoder = super().decoder()
        decoder.carries_more = self.first_shared_layer < self.layers  # a skipped layer would leave others without KV
        if not self.per_layer_size:
            return decoder
        return PerLayerDecoder(
            embedding=decoder.embedding,
            per_layer_embedding=self.per_layer_embedding(),
            layers=decoder.layers,
            norm=decoder.norm,
            head=decoder.head,
        )

    def context(self) -> int:
        return min(self.stated_context, LONGEST_CONTEXT)

    def norm(self, name: str, width: int | None = None) -> RMSNorm:
        return RMSNorm(name, width or self.hidden_size, self.epsilon)

    def layer(self, name: str, index: int) -> list[Sublayer]:
        attention = self.attention(f"{name}.self_attn", index)
        per_layer_input = self.per_layer_input(name, index) if self.per_layer_size else None
        return [
            Residual(self.norm(f"{name}.input_layernorm"), attention, self.norm(f"{name}.post_attention_layernorm")),
            LayerEnd(self.feed_forward(name, index), per_layer_input, Weight(f"{name}.layer_scalar", (1,))),
        ]

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        inputs = inputs or self.hidden_size
        kind = self.layer_types[index]
        kv_heads, head_dim = self.kv_heads_by_type[kind]
        bias = self.has_qkv_bias()
        attention = Attention(
            q_proj=Linear(f"{name}.q_proj", inputs, self.heads * head_dim, bias),
            k_proj=None,
            v_proj=None,
            o_proj=Linear(f"{name}.o_proj", self.heads * head_dim, self.hidden_size, bias),
            q_norm=self.norm(f"{name}.q_norm", head_dim),
            heads=self.heads,
            slot=KvSlot(f"model.layers.{self._kv_owner(index)}.self_attn", kv_heads, head_dim),
            rope=self.ropes[kind],
            scoring=Scoring(scale=1, window=self.window() if kind == SLIDING else 0),
        )
        if index < self.first_shared_layer:
            attention.k_proj = Linear(f"{name}.k_proj", inputs, kv_heads * head_dim, bias)
            if kind == FULL and self.settings.flag("attention_k_eq_v"):
                attention.v_proj = attention.k_proj
            else:
                attention.v_proj = Linear(f"{name}.v_proj", inputs, kv_heads * head_dim, bias)
            attention.k_norm = self.norm(f"{name}.k_norm", head_dim)
            attention.v_norm = WeightlessNorm(head_dim, self.epsilon)
        return attention

    def feed_forward(self, layer: str, index: int) -> Residual:
        is_double = index >= self.first_shared_layer and self.settings.flag("use_double_wide_mlp")
        mlp = self.mlp(f"{layer}.mlp", 2 * self.mlp_size if is_double else self.mlp_size)
        norm = self.norm(f"{layer}.pre_feedforward_layernorm")
        post_norm = self.norm(f"{layer}.post_feedforward_layernorm")
        if self.settings.flag("enable_moe_block"):
            return Residual(None, self.mlp_and_experts(layer, norm, mlp), post_norm)
        return Residual(norm, mlp, post_norm)

    def mlp_and_experts(self, layer: str, mlp_norm: Sublayer, mlp: Sublayer) -> MLPAndExperts:
        count, top_k = count_and_top_k(self.settings, "num_experts", "top_k_experts")
        shape = count, self.settings.size("moe_intermediate_size"), self.hidden_size
        experts = gated_experts(f"{layer}.experts", shape, Routing(top_k), Gating(self.activation()))
        router_norm = self.norm(f"{layer}.router")
        router_norm.weight = Weight(f"{layer}.router.scale", (self.hidden_size,))
        return MLPAndExperts(
            mlp_norm=mlp_norm,
            mlp=mlp,
            mlp_post_norm=self.norm(f"{layer}.post_feedforward_layernorm_1"),
            router_norm=router_norm,
            router=router(f"{layer}.router.proj", self.hidden_size, count),
            experts_norm=self.norm(f"{layer}.pre_feedforward_layernorm_2"),
            experts=experts._replace(scales=Weight(f"{layer}.router.per_expert_scale", (count,))),
            experts_post_norm=self.norm(f"{layer}.post_feedforward_layernorm_2"),
        )

    def per_layer_embedding(self) -> PerLayerEmbedding:
        tokens = self.settings.size("vocab_size_per_layer_input", most=2**24)
        if tokens < self.vocab_size:
            raise ForerunError("vocab_size_per_layer_input must not be below vocab_size")
        width = self.layers * self.per_layer_size
        return PerLayerEmbedding(
            table=Embedding("model.embed_tokens_per_layer", tokens, width, scale=self.per_layer_size**0.5),
            projection=Linear("model.per_layer_model_projection", self.hidden_size, width, keeps_type=True),
            norm=self.norm("model.per_layer_projection_norm", self.per_layer_size),
        )

    def per_layer_input(self, layer: str, index: int) -> PerLayerInput:
        size = self.per_layer_size
        return PerLayerInput(
            columns=slice(index * size, (index + 1) * size),
            gate=Linear(f"{layer}.per_layer_input_gate", self.hidden_size, size),
            projection=Linear(f"{layer}.per_layer_projection", size, self.hidden_size),
            norm=self.norm(f"{layer}.post_per_layer_input_norm"),
            activation=self.activation(),
        )

    @cached_property
    def layer_types(self) -> list[str]:
        """As in transformers, the last layer has full attention, whatever the config says."""
        return [*super().layer_types[:-1], FULL]

    def rope_settings(self) -> dict[str, Settings]:
        settings = self.settings
        if settings.get("rope_scaling"):
            raise settings.unsupported("rope_scaling")
        by_type = as_object("rope_parameters", settings.get("rope_parameters")) or _USUAL_ROPES
        ropes = {}
        for kind in self.kv_heads_by_type:
            if kind not in by_type:
                raise settings.unsupported("rope_parameters")
            ropes[kind] = rope = completed(as_object(kind, by_type[kind]), settings)
            if rope["rope_type"] not in ("default", "proportional", "linear", "factors"):
                raise rope.unsupported("rope_type")
            if rope["rope_type"] != "proportional" and rope["partial_rotary_factor"] not in (None, 1):
                raise rope.unsupported("partial_rotary_factor")
        return ropes

    @cached_property
    def ropes(self) -> dict[str, Rope]:
        return {
            kind: parse_rope(rope, self.kv_heads_by_type[kind].head_dim, self.stated_context)
            for kind, rope in self.rope_settings().items()
        }

    def _kv_owner(self, index: int) -> int:
        """A layer that shares KV reads that of the last layer of its type that has its own."""
        if index < self.first_shared_layer:
            return index
        kind = self.layer_types[index]
        return next(owner for owner in reversed(range(self.first_shared_layer)) if self.layer_types[owner] == kind)

    def _global_kv_heads(self) -> dict[str, KvHeads]:
        """As the published configs state them."""
        settings = self.settings
        full = {"head_dim": settings.size("global_head_dim", most=4096)}
        if settings.flag("attention_k_eq_v"):
            full["num_key_value_heads"] = settings.size("num_global_key_value_heads", self.kv_heads)
        return {kind: self._kv_heads(full if kind == FULL else {}) for kind in dict.fromkeys(self.layer_types)}

    def _listed_kv_heads(self) -> dict[str, KvHeads]:
        """As newer releases of transformers save them, under each layer's number."""
        listed = as_object("per_layer_config", self.settings["per_layer_config"])
        if not all(re.fullmatch(r"[0-9]{1,6}", number) for number in listed):
            raise self.settings.unsupported("per_layer_config")
        by_layer = {int(number): as_object("per_layer_config", changes) for number, changes in listed.items()}
        by_type: dict[str, KvHeads] = {}
        for index, kind in enumerate(self.layer_types):
            changes = by_layer.get(index, {})
            heads = self._kv_heads(changes)
            if changes.keys() - {"head_dim", "num_key_value_heads"} or by_type.setdefault(kind, heads) != heads:
                raise self.settings.unsupported("per_layer_config")
        return by_type

    def _kv_heads(self, changes: Mapping[str, Any]) -> KvHeads:
        settings = Settings(changes)
        heads = settings.size("num_key_value_heads", self.kv_heads, most=1024)
        head_dim = settings.size("head_dim", self.head_dim, most=4096)
        if self.heads % heads or head_dim % 2:
            raise ForerunError("each layer's KV heads must divide num_attention_heads, and its head_dim must be even")
        return KvHeads(heads, head_dim)


class Gemma4Unified(Gemma4):
    """The 12B model, which has neither per-layer embeddings nor experts."""

    model_type = "gemma4_unified_text"
    outer_model_types = ("gemma4_unified",)
    keys = _DENSE_KEYS
    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 2**18,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }


def _count(settings: Settings, key: str, most: int) -> int:
    return check_integer(key, settings.get(key) or 0, 0, most)


def _for_each_layer(settings: Settings, key: str) -> list[Any]:
    """A GGUF header has either one value or a list."""
    layers = settings["num_hidden_layers"]
    values = settings[key] if isinstance(settings.get(key), list) else [settings.size(key)] * layers
    if len(values) != layers:
        raise ForerunError(f"{key} must have a value for each of the {layers} layers: choose another file")
    return [check_integer(key, value, 1) for value in values]


def _heads_from_gguf(settings: Settings) -> None:
    sizes = {FULL: settings["head_dim"], SLIDING: settings.size("sliding_head_dim")}
    for key in ("sliding_value_dim", "sliding_rotary_dim"):
        if settings.get(key, sizes[SLIDING]) != sizes[SLIDING]:
            raise settings.unsupported(key)
    counts = _for_each_layer(settings, "num_key_value_heads")
    settings["num_key_value_heads"] = counts[0]
    settings["per_layer_config"] = {
        str(index): {"head_dim": sizes[kind], "num_key_value_heads": counts[index]}
        for index, kind in enumerate(settings["layer_types"])
    }


def _mlp_size_from_gguf(settings: Settings) -> None:
    """Any other list of sizes than these two kinds will not match the tensors."""
    sizes = _for_each_layer(settings, "intermediate_size")
    settings["intermediate_size"] = sizes[0]
    settings["use_double_wide_mlp"] = sizes[-1] == 2 * sizes[0]
