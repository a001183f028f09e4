"""Keeps the meaning of drafters that were trained with version 1 of forerun.json.

A run that starts from a published drafter saves that drafter's config. Version 1 read some of its keys in another way,
or not at all, and the weights were trained for that reading.
"""

from collections.abc import Mapping
from typing import Any

from forerun.nn.drafters.unsupported import NEUTRAL_VALUES

_EAGLE_TAPS = "eagle_aux_hidden_state_layer_ids"


def from_version_1(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config that gives today the arithmetic that `config` gave then."""
    migrated = _without_ignored_keys(config)
    layer = migrated.get("transformer_layer_config")
    if isinstance(layer, dict):
        migrated["transformer_layer_config"] = _without_ignored_keys(layer)
    eagle = migrated.get("eagle_config")
    if isinstance(eagle, dict):
        migrated["eagle_config"] = _only(eagle, _EAGLE_TAPS, "use_aux_hidden_state")
    if "speculators_model_type" in migrated:
        return migrated
    dflash = migrated.get("dflash_config")
    if isinstance(dflash, dict):
        migrated["block_size"] = migrated.get("block_size", dflash.get("block_size"))
        migrated["dflash_config"] = _only(dflash, "mask_token_id", "target_layer_ids")
        migrated.pop("target_layer_ids", None)
        migrated.pop(_EAGLE_TAPS, None)
        if migrated.get("sliding_window_non_causal", True):
            migrated["is_causal"] = False
    elif migrated.get("architectures") == ["LlamaForCausalLMEagle3"] and not migrated.get(_EAGLE_TAPS):
        migrated["norm_before_head"] = migrated.pop("norm_output", True)
    return migrated


def _without_ignored_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    ignored = {*NEUTRAL_VALUES, "is_causal"}
    if table.get("model_type") in ("qwen2", "qwen3") and not table.get("use_sliding_window"):
        ignored.add("layer_types")
    return {key: value for key, value in table.items() if key not in ignored}


def _only(table: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: table[key] for key in keys if key in table}
