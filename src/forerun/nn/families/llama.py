"""Llama, and the base of every family. A family overrides the methods in which it differs."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

from forerun.errors import ForerunError, check_number
from forerun.nn.decoder import EMBEDDINGS, HEAD, Decoder
from forerun.nn.layers import Attention, Embedding, GatedMLP, Head, Linear, Residual, RMSNorm, Sublayer
from forerun.nn.ops import Activation, KvSlot, Scoring
from forerun.nn.rope import FULL, LONGEST_CONTEXT, SLIDING, Rope, parse_rope, rope_settings, scaled_context
from forerun.nn.settings import Settings

# The keys of config.json that transformers reads for every family, and that are applied here.
COMMON_KEYS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "sliding_window", "layer_types"),
    *("max_position_embeddings", "original_max_position_embeddings", "partial_rotary_factor"),
    *("rope_parameters", "rope_scaling", "rope_theta"),
)
# Keys that change how a model of any family runs, and that the native back end does not implement.
PYTORCH_KEYS = (
    *("quantization_config", "per_layer_config", "configuration_files", "is_encoder_decoder"),
    *("attention_chunk_size", "kv_sharing_modes", "rope_interleaved", "use_bidirectional_attention"),
)
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


class Llama:
    """Turns a config into a `Decoder`.

    A config means what it means to transformers. A key that transformers reads for the family is applied, or raises
    UnsupportedError, which sends the model to PyTorch. Any other key changes nothing there, and so is ignored here.
    """

    model_type: ClassVar[str] = "llama"
    outer_model_types: ClassVar[tuple[str, ...]] = ()  # of multimodal models around it, whose text it runs
    keys: ClassVar[tuple[str, ...]] = ("hidden_act", "attention_bias", "mlp_bias")  # read, beside COMMON_KEYS
    defaults: ClassVar[Mapping[str, Any]] = {}  # transformers', for keys that a config.json may leave out

    gguf_architecture: ClassVar[str | None] = "llama"
    more_gguf_architectures: ClassVar[tuple[str, ...]] = ()  # where llama.cpp has several for the family
    gguf_keys: ClassVar[Mapping[str, str]] = {}  # from a header key that only this family has to its setting
    gguf_tensors: ClassVar[Mapping[str, str]] = {}  # names that the gguf package lacks, without a layer's prefix
    gguf_interleaves_rope: ClassVar[bool] = True  # its converter reorders the rows of queries and keys

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = settings = Settings({**self.defaults, **config})
        for key in PYTORCH_KEYS:
            if settings.get(key):
                raise settings.unsupported(key)
        self.vocab_size = settings.size("vocab_size", most=2**24)
        self.hidden_size = settings.size("hidden_size")
        self.mlp_size = settings.size("intermediate_size", most=2**22)
        self.layers = settings.size("num_hidden_layers", most=4096)
        self.heads = settings.size("num_attention_heads", most=1024)
        self.kv_heads = settings.size("num_key_value_heads", self.heads, most=1024)
        self.head_dim = settings.size("head_dim", self.hidden_size // self.heads, most=4096)
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ForerunError(
                "num_attention_heads must be a multiple of num_key_value_heads, and head_dim must be even"
            )
        self.epsilon = check_number("rms_norm_eps", settings.get("rms_norm_eps", 1e-6), 0, 1)
        self.stated_context = settings.size("max_position_embeddings", 2048, most=2**31)

    @classmethod
    def reads(cls, key: str) -> bool:
        return key in COMMON_KEYS or key in PYTORCH_KEYS or key in cls.keys

    @classmethod
    def text_config(cls, config: Mapping[str, Any]) -> Mapping[str, Any]:
        """If `config` is of a multimodal model around this family, its text model's. Any other is returned as is."""
        is_outer = config.get("model_type") in vars(cls).get("outer_model_types", ())  # a subclass has its own
        if not is_outer or not isinstance(config.get("text_config"), dict):
            return config
        outer = {key: config[key] for key in PYTORCH_KEYS if config.get(key)}
        # The head belongs to the outer model, which ties it by its own setting.
        is_tied = config.get("tie_word_embeddings", cls.defaults.get("tie_word_embeddings", False))
        return {**config["text_config"], **outer, "model_type": cls.model_type, "tie_word_embeddings": is_tied}

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        """Changes `settings` where llama.cpp reads this architecture's header in its own way."""
        if cls is Llama and settings.get("sliding_window"):  # llama.cpp has no architecture for Mistral
            settings["model_type"] = "mistral"

    def tensor_name(self, stored: str) -> str | None:
        """The name here of a checkpoint's tensor, in safetensors or GGUF. None leaves out one that is never read."""
        return stored

    def decoder(self) -> Decoder:
        return Decoder(
            embedding=self.embedding(),
            layers=[self.layer(f"model.layers.{index}", index) for index in range(self.layers)],
            norm=self.norm("model.norm"),
            head=self.head(),
        )

    def context(self) -> int:
        return min(scaled_context(self.rope_settings()[FULL], self.stated_context), LONGEST_CONTEXT)

    def embedding(self) -> Embedding:
        return Embedding(EMBEDDINGS, self.vocab_size, self.hidden_size)

    def head(self) -> Head:
        return Head(
            EMBEDDINGS if self.settings.flag("tie_word_embeddings") else HEAD, self.vocab_size, self.hidden_size
        )

    def norm(self, name: str, width: int | None = None) -> RMSNorm:
        return RMSNorm(name, width or self.hidden_size, self.epsilon)

    def layer(self, name: str, index: int) -> list[Sublayer]:
        return [
            Residual(self.norm(f"{name}.input_layernorm"), self.attention(f"{name}.self_attn", index)),
            Residual(self.norm(f"{name}.post_attention_layernorm"), self.feed_forward(name, index)),
        ]

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        """`inputs` is for a drafter whose layer takes more than a hidden state."""
        inputs = inputs or self.hidden_size
        query_width = self.heads * self.head_dim
        kv_width = self.kv_heads * self.head_dim
        is_sliding = self.layer_types[index] == SLIDING
        return Attention(
            q_proj=Linear(f"{name}.q_proj", inputs, query_width, self.has_qkv_bias()),
            k_proj=Linear(f"{name}.k_proj", inputs, kv_width, self.has_qkv_bias()),
            v_proj=Linear(f"{name}.v_proj", inputs, kv_width, self.has_qkv_bias()),
            o_proj=Linear(f"{name}.o_proj", query_width, self.hidden_size, self.settings.flag("attention_bias")),
            heads=self.heads,
            slot=KvSlot(name, self.kv_heads, self.head_dim),
            rope=self.ropes[self.layer_types[index]],
            scoring=Scoring(self.head_dim**-0.5, window=self.window() if is_sliding else 0),
        )

    def feed_forward(self, layer: str, index: int) -> Sublayer:
        return self.mlp(f"{layer}.mlp")

    def mlp(self, name: str, size: int | None = None) -> GatedMLP:
        size = size or self.mlp_size
        bias = self.settings.flag("mlp_bias")
        return GatedMLP(
            gate_proj=Linear(f"{name}.gate_proj", self.hidden_size, size, bias),
            up_proj=Linear(f"{name}.up_proj", self.hidden_size, size, bias),
            down_proj=Linear(f"{name}.down_proj", size, self.hidden_size, bias),
            activation=self.activation(),
        )

    def has_qkv_bias(self) -> bool:
        return self.settings.flag("attention_bias")

    def activation(self, key: str = "hidden_act") -> Activation:
        name = str(self.settings.get(key) or self.defaults.get(key, "silu"))
        if name not in _ACTIVATIONS:
            raise self.settings.unsupported(key)
        return _ACTIVATIONS[name]

    def window(self) -> int:
        """Of the sliding layers, or 0 for none."""
        if not self.settings.get("sliding_window"):
            return 0
        return min(self.settings.size("sliding_window", most=2**31), LONGEST_CONTEXT)

    def slides(self, index: int) -> bool:
        """Whether this layer has the window, where the config has one and lists no layer_types."""
        raise self.settings.unsupported("sliding_window")

    @cached_property
    def layer_types(self) -> list[str]:
        usual = [SLIDING if self.window() and self.slides(index) else FULL for index in range(self.layers)]
        return self.settings.per_layer("layer_types", usual, (FULL, SLIDING))

    def rope_settings(self) -> dict[str, Settings]:
        """For each type of layer."""
        rope = rope_settings(self.settings)
        if rope["partial_rotary_factor"] not in (None, 1):
            raise rope.unsupported("partial_rotary_factor")
        return {FULL: rope, SLIDING: rope}

    @cached_property
    def ropes(self) -> dict[str, Rope]:
        return {
            kind: parse_rope(rope, self.head_dim, self.stated_context) for kind, rope in self.rope_settings().items()
        }
