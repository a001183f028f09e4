"""Reads a checkpoint's generation config, from where transformers would."""

from collections.abc import Mapping
from typing import Any

from forerun.files import read_json_object
from forerun.models.repository import Repository

# The generation keys that config.json held before generation_config.json existed. Old releases of transformers wrote
# all of them out, so a key at its default here was not chosen by the model's author.
_OLD_DEFAULTS: dict[str, Any] = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
    "repetition_penalty": 1.0,
    "max_length": 20,
    "min_length": 0,
}
_NESTED_CONFIGS = ("decoder", "generator", "text_config")


def read_generation_config(repository: Repository, model_config: Mapping[str, Any]) -> dict[str, Any]:
    """`model_config` is config.json, which stands in where there is no generation_config.json."""
    if repository.has("generation_config.json"):
        config = read_json_object(repository.fetch("generation_config.json"))
    else:
        config = _from_model_config(model_config)
    if model_config.get("is_encoder_decoder"):
        # The decoder's prompt is always one start token, so a total length is a length of the answer.
        for total, new in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
            length = config.pop(total, None)
            if isinstance(length, int) and length > 1 and config.get(new) is None:
                config[new] = length - 1
    return config


def _from_model_config(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of the architecture come along, and nothing reads them."""
    parts = (model_config.get(name) for name in _NESTED_CONFIGS)
    nested = next((part for part in parts if isinstance(part, dict)), {})
    config = {
        key: value
        for source in (nested, model_config)
        for key, value in source.items()
        if value is not None and value != _OLD_DEFAULTS.get(key)
    }
    if config.keys() & {"temperature", "top_k", "top_p", "typical_p"}:
        config.setdefault("do_sample", False)
    if config.get("force_bos_token_to_be_generated"):
        config["forced_bos_token_id"] = config.get("bos_token_id")
    return config
