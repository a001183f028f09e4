"""The model families that the native back end runs. Each class in this folder with a model type is one."""

from collections.abc import Mapping
from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from forerun.errors import UnsupportedError
from forerun.nn.families.llama import Llama

_MODULES = [import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)]
_CLASSES: list[type[Llama]] = [
    value
    for module in _MODULES
    for value in vars(module).values()
    if isinstance(value, type) and issubclass(value, Llama) and value.__module__ == module.__name__
]
# A name belongs to the class that states it, and not to those that inherit it.
FAMILIES = {name: family for family in _CLASSES if (name := vars(family).get("model_type"))}
GGUF_FAMILIES = {name: family for family in _CLASSES if (name := vars(family).get("gguf_architecture"))}
GGUF_FAMILIES |= {name: family for family in _CLASSES for name in vars(family).get("more_gguf_architectures", ())}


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
