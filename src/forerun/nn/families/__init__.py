"""The model families that the native back end runs. Each is one file, and one line here."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from forerun.errors import UnsupportedError
from forerun.nn.families.llama import Llama

_REGISTRY = (
    "llama:Llama",
    "mistral:Mistral",
    "qwen2:Qwen2",
    "qwen3:Qwen3",
    "phi3:Phi3",
    "gemma2:Gemma2",
    "gemma3:Gemma3",
    "smollm3:SmolLM3",
    "granite:Granite",
    "granite_moe:GraniteMoe",
    "qwen3_moe:Qwen3Moe",
    "qwen3_5:Qwen3_5",
    "qwen3_5_moe:Qwen3_5Moe",
)

_CLASSES: list[type[Llama]] = [resolve_name(f"{__name__}.{entry}") for entry in _REGISTRY]
FAMILIES = {family.model_type: family for family in _CLASSES}
GGUF_FAMILIES = {family.gguf_architecture: family for family in _CLASSES if family.gguf_architecture}


def find_family(model_type: object) -> type[Llama]:
    if str(model_type) not in FAMILIES:
        raise UnsupportedError(
            f"the architecture {model_type!r:.60} is not supported: choose from {', '.join(FAMILIES)}"
        )
    return FAMILIES[str(model_type)]


def from_model_config(config: Mapping[str, Any]) -> Llama:
    """From a model's config.json, which may also hold keys of other families and of other programs.

    Raises UnsupportedError for a model that needs PyTorch.
    """
    for family in _CLASSES:
        config = family.text_config(config)
    family = find_family(config.get("model_type"))
    return family({key: value for key, value in config.items() if family.reads(key)})
