"""LFM2 and 2.5: most layers have a short convolution in place of attention."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from forerun.errors import ForerunError, check_integer, check_number
from forerun.nn.decoder import Decoder
from forerun.nn.families.hybrid import layers_with
from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention, GatedMLP, Linear, Residual, Sublayer
from forerun.nn.recurrent import MOST_TAPS, Conv, ShortConv
from forerun.nn.rope import FULL, SLIDING
from forerun.nn.settings import Settings

CONV = "conv"
LFM_KEYS = ("norm_eps", "conv_bias", "conv_L_cache")  # those of every later family too


class Lfm2(Llama):
    model_type = "lfm2"
    outer_model_types: ClassVar[tuple[str, ...]] = ("lfm2_vl",)
    keys: ClassVar[tuple[str, ...]] = (
        *LFM_KEYS,
        *("tie_embedding", "full_attn_idxs"),
        *("block_ff_dim", "block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 65536,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "norm_eps": 1e-5,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1,
        "block_multiple_of": 256,
    }
    gguf_architecture: ClassVar[str | None] = "lfm2"
    gguf_interleaves_rope = False
    gguf_keys: ClassVar[Mapping[str, str]] = {
        "attention.layer_norm_rms_epsilon": "norm_eps",
        "shortconv.l_cache": "conv_L_cache",
    }
    gguf_tensors: ClassVar[Mapping[str, str]] = {
        "model.embedding_norm.weight": "token_embd_norm.weight",
        **{f"conv.{part}.weight": f"shortconv.{part}.weight" for part in ("in_proj", "conv", "out_proj")},
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        settings = self.settings
        if "tie_embedding" in settings:
            settings["tie_word_embeddings"] = settings.flag("tie_embedding")
        self.epsilon = check_number("norm_eps", settings["norm_eps"], 0, 1)
        self.mlp_size = settings.size("block_ff_dim", self.mlp_size, most=2**22)
        if settings.flag("block_auto_adjust_ff_dim"):
            self.mlp_size = self._adjusted_mlp_size()

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        attends = layers_with(settings, "num_key_value_heads")
        usual = [SLIDING if settings.get("sliding_window") else FULL] * len(attends)
        kinds = settings.per_layer("layer_types", usual, (FULL, SLIDING))
        settings["layer_types"] = [kinds[index] if attends[index] else CONV for index in range(len(attends))]
        settings["block_auto_adjust_ff_dim"] = False  # the converter has done it

    def decoder(self) -> Decoder:
        decoder = super().decoder()
        decoder.norm = self.norm("model.embedding_norm")
        return decoder

    def layer(self, name: str, index: int) -> list[Sublayer]:
        return [
            Residual(self.norm(f"{name}.operator_norm"), self.mixer(name, index)),
            Residual(self.norm(f"{name}.ffn_norm"), self.feed_forward(name, index)),
        ]

    def mixer(self, layer: str, index: int) -> Sublayer:
        if self.layer_types[index] == CONV:
            return self._short_conv(f"{layer}.conv")
        return self.normed_attention(f"{layer}.self_attn", index)

    def normed_attention(self, name: str, index: int) -> Attention:
        attention = self.attention(name, index)
        attention.o_proj = Linear(f"{name}.out_proj", self.heads * self.head_dim, self.hidden_size)
        attention.q_norm = self.norm(f"{name}.q_layernorm", self.head_dim)
        attention.k_norm = self.norm(f"{name}.k_layernorm", self.head_dim)
        return attention

    def feed_forward(self, layer: str, index: int) -> Sublayer:
        name = f"{layer}.feed_forward"
        return GatedMLP(
            gate_proj=Linear(f"{name}.w1", self.hidden_size, self.mlp_size),
            up_proj=Linear(f"{name}.w3", self.hidden_size, self.mlp_size),
            down_proj=Linear(f"{name}.w2", self.mlp_size, self.hidden_size),
            activation="silu",
        )

    @cached_property
    def layer_types(self) -> list[str]:
        usual = [self.usual_layer_type(index) for index in range(self.layers)]
        return self.settings.per_layer("layer_types", usual, (CONV, FULL, SLIDING))

    def usual_layer_type(self, index: int) -> str:
        """Where the config lists no layer_types."""
        attending = self.settings.get("full_attn_idxs")
        if attending is not None and not isinstance(attending, list):
            raise ForerunError(f"full_attn_idxs must be a list, not {attending!r:.60}")
        return FULL if attending is None or index in attending else CONV

    def _short_conv(self, name: str) -> ShortConv:
        width = self.hidden_size
        bias = self.settings.flag("conv_bias")
        return ShortConv(
            in_proj=Linear(f"{name}.in_proj", width, 3 * width, bias),
            conv=Conv(f"{name}.conv", width, self.settings.size("conv_L_cache", most=MOST_TAPS), bias),
            out_proj=Linear(f"{name}.out_proj", width, width, bias),
        )

    def _adjusted_mlp_size(self) -> int:
        """The config gives the size of an MLP without a gate that would have as many weights."""
        size = 2 * self.mlp_size // 3
        if self.settings["block_ffn_dim_multiplier"] is not None:
            multiple = self.settings.size("block_multiple_of")
            size = int(size * self.settings.number("block_ffn_dim_multiplier", 1))
            size = -(-size // multiple) * multiple
        return check_integer("the adjusted intermediate_size", size, 1, 2**22)
