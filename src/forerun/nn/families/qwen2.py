"""Qwen2 and Qwen2.5: biases on queries, keys and values, and optionally a window in the later layers."""

from collections.abc import Mapping
from typing import Any, ClassVar

from forerun.errors import check_integer
from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention, Linear
from forerun.nn.settings import Settings


class Qwen(Llama):
    """What Qwen3 shares with Qwen2."""

    keys: ClassVar[tuple[str, ...]] = ("hidden_act", "use_sliding_window", "max_window_layers")
    defaults = {
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
        "num_key_value_heads": 32,
    }
    gguf_interleaves_rope = False

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        settings["sliding_window"] = None  # the file does not say which layers have it
        settings.pop("layer_types", None)

    def window(self) -> int:
        window = super().window()
        return window if self.settings.flag("use_sliding_window") else 0

    def slides(self, index: int) -> bool:
        return index >= check_integer("max_window_layers", self.settings["max_window_layers"], 0)


class Qwen2(Qwen):
    model_type = "qwen2"
    gguf_architecture = "qwen2"

    def has_qkv_bias(self) -> bool:
        return True

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        attention = super().attention(name, index, inputs)
        attention.o_proj = Linear(f"{name}.o_proj", self.heads * self.head_dim, self.hidden_size)  # never a bias
        return attention
