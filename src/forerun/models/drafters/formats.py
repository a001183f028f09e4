"""Tells published formats apart, and brings their settings and names to the form that the networks take."""

import re
from collections.abc import Callable, Collection
from typing import Any

from forerun.errors import ForerunError
from forerun.models.drafters.adapter import Adapter
from forerun.models.drafters.base import Network, Settings
from forerun.models.drafters.block import Block
from forerun.models.drafters.eagle import Eagle, Eagle3
from forerun.models.drafters.heads import Heads, MlpSpeculator
from forerun.models.drafters.unsupported import refuse_unsupported
from forerun.models.model import Dimensions

Maker = Callable[[Settings, Dimensions], Network]

_BY_TYPE: dict[str, Maker] = {"medusa": Heads, "forerun_heads": Heads, "mlp_speculator": MlpSpeculator}
_BY_TYPE["forerun_adapter"] = Adapter
_TAPS = "eagle_aux_hidden_state_layer_ids"
_QWEN_TENSORS = ("layers.0.self_attn.q_norm.weight", "layers.0.self_attn.q_proj.bias")


def names_a_drafter(config: Settings) -> bool:
    """EAGLE's own config is that of any Llama with one layer, so only its tensors tell."""
    keys = ("speculators_model_type", "draft_vocab_size", "dflash_config", "medusa_num_heads", "eagle_config")
    return (
        any(key in config for key in keys)
        or str(config.get("model_type")) in _BY_TYPE
        or bool(re.search("eagle|dflash", str(config.get("architectures")), re.IGNORECASE))
    )


def make_network(config: Settings, tensors: Collection[str], target: Dimensions) -> Network:
    """`tensors` are the checkpoint's, by their usual names."""
    refuse_unsupported(config)
    if "speculators_model_type" in config:
        return _from_speculators(config, target)
    if "medusa_num_heads" in config:
        return Heads(_original_medusa(config, tensors), target)
    if (kind := str(config.get("model_type"))) in _BY_TYPE:
        # Its layers are Llama's, whatever the drafter as a whole is called.
        return _BY_TYPE[kind]({**config, "model_type": "llama"}, target)
    if "dflash_config" in config:
        return Block(config, target)
    if "draft_vocab_size" in config or "layers.0.hidden_norm.weight" in tensors:
        return Eagle3(_flat_eagle3(config, tensors), target)
    return Eagle({**config, "bias": config.get("bias", "fc.bias" in tensors or not tensors)}, target)


def usual_name(name: str) -> str:
    name = re.sub(r"^midlayer\.", "layers.0.", re.sub(r"^(model|speculator|medusa_heads?)\.", "", name))
    name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name)
    return re.sub(r"^(\d+)\.\d+\.weight$", r"lm_heads.\1.weight", name)


def _original_medusa(config: Settings, tensors: Collection[str]) -> Settings:
    """Some published configs give fewer heads than their files hold."""
    heads = len({found[1] for name in tensors if (found := re.match(r"blocks\.(\d+)\.", name))})
    return {
        "num_heads": heads or config["medusa_num_heads"],
        "num_hidden_layers": config.get("medusa_num_layers"),
        "medusa_fc_bias": True,
    }


def _flat_eagle3(config: Settings, tensors: Collection[str]) -> Settings:
    settings = dict(config)
    nested = config.get("eagle_config") or {}
    if not config.get(_TAPS):  # SpecForge counts a layer's output, where the others count its input
        settings[_TAPS] = _shifted(nested.get(_TAPS), 1)
    settings["use_aux_hidden_state"] = nested.get("use_aux_hidden_state", True)
    settings["norm_before_fc"] = config.get("norm_before_fc") or nested.get("norm_before_fc")
    # SpecForge builds a Llama layer whatever the model_type, which may be the target's.
    is_specforge = config.get("architectures") == ["LlamaForCausalLMEagle3"]
    if is_specforge and config.get("model_type") != "mistral" and not any(name in tensors for name in _QWEN_TENSORS):
        settings["model_type"] = "llama"
    return settings


def _from_speculators(config: Settings, target: Dimensions) -> Network:
    if not isinstance(layer := config.get("transformer_layer_config"), dict):
        raise ForerunError("transformer_layer_config must be a JSON object")
    settings: dict[str, Any] = {**config, **layer}
    if (kind := config["speculators_model_type"]) == "eagle3":
        return Eagle3({"norm_before_residual": True, **settings}, target)  # as vLLM takes one that does not say
    if kind != "dflash":
        raise ForerunError(f"the speculators type {kind!r:.40} is not supported: choose eagle3 or dflash")
    own = {
        "mask_token_id": config.get("mask_token_id"),
        "target_layer_ids": _shifted(config.get("aux_hidden_state_layer_ids"), -1),
    }
    return Block({**settings, "dflash_config": own}, target)


def _shifted(taps: object, offset: int) -> object:
    return [tap + offset if type(tap) is int else tap for tap in taps] if isinstance(taps, list) else taps
