"""SmolLM3: every fourth layer has no RoPE."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from forerun.nn.families.llama import Llama
from forerun.nn.layers import Attention
from forerun.nn.settings import Settings


class SmolLM3(Llama):
    model_type = "smollm3"
    keys = (*Llama.keys, "use_sliding_window", "no_rope_layers", "no_rope_layer_interval")
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
    }
    gguf_architecture = "smollm3"

    @classmethod
    def settings_from_gguf(cls, settings: Settings, header: Mapping[str, Any]) -> None:
        settings["sliding_window"] = None  # the file does not say which layers have it
        settings.pop("layer_types", None)

    def attention(self, name: str, index: int, inputs: int | None = None) -> Attention:
        attention = super().attention(name, index, inputs)
        if not self.uses_rope[index]:
            attention.rope = None
        return attention

    def slides(self, index: int) -> bool:
        return self.settings.flag("use_sliding_window") and not self.uses_rope[index]

    @cached_property
    def uses_rope(self) -> list[bool]:
        """Despite its name, no_rope_layers has 1 for a layer with RoPE."""
        interval = self.settings.size("no_rope_layer_interval", 4, most=4096)
        usual = [(index + 1) % interval != 0 for index in range(self.layers)]
        return self.settings.per_layer("no_rope_layers", usual, (0, 1))
