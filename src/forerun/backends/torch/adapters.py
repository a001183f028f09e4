"""Merges a PEFT adapter into a network, and refuses one that would be applied only in part."""

import dataclasses
import tempfile
import warnings
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from forerun.errors import ForerunError
from forerun.files import read_json_object
from forerun.models.adapters import ADAPTER_WEIGHTS
from forerun.models.model import Model
from forerun.models.repository import ADAPTER, Repository
from forerun.models.tensors import tensors_in
from forerun.models.transformers_config import read_transformers_config

# Settings of a config.json that change the answer and leave every tensor's shape as it is.
_SHAPELESS_SETTINGS = ("rope_parameters", "sliding_window")


@contextmanager
def without_adapter(folder: Path) -> Iterator[Path]:
    """The folder, or links to its other files. transformers would apply an adapter that lies there, unchecked."""
    if not (folder / ADAPTER).exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path.name != ADAPTER:
                Path(scratch, path.name).symlink_to(path.absolute())
        yield Path(scratch)


def merge_adapter(network: Any, model: Model) -> Any:
    """Changes `network`, which is the model's base, and returns it with the adapter's weights added in."""
    adapter = model.adapter
    assert adapter
    _check_settings(adapter, model)
    base_vocab_size = network.get_input_embeddings().weight.shape[0]
    resized = model.vocab_size != network.config.get_text_config(decoder=True).vocab_size
    if resized:
        network.resize_token_embeddings(model.vocab_size, mean_resizing=False)
        for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
            layer.weight.data[base_vocab_size:] = torch.nan  # shows below whether the adapter has filled these rows
    embeddings = network.get_input_embeddings()
    head = network.get_output_embeddings()

    adapted = _with_adapter(network, adapter)
    if head.weight is embeddings.weight:
        # Merging an update of either into their shared matrix would change the other as well.
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        merged = adapted.merge_and_unload()
        if torch.equal(head.weight, embeddings.weight):
            head.weight = embeddings.weight
    else:
        merged = adapted.merge_and_unload()

    for layer in (merged.get_input_embeddings(), merged.get_output_embeddings()):
        if resized and layer.weight[base_vocab_size:].isnan().any():
            raise ForerunError(
                f"the adapter {adapter.name} adds tokens, and lacks their rows of the embeddings or of the head: "
                "save it again with save_embedding_layers=True"
            )
    return merged


def _with_adapter(network: Any, adapter: Repository) -> Any:
    """The steps of PeftModel.from_pretrained, which only warns of the tensors that it cannot place."""
    import peft

    path = adapter.fetch(ADAPTER_WEIGHTS)
    config = peft.PeftConfig.from_pretrained(str(path.parent))
    if config.is_prompt_learning:
        raise ForerunError(f"{adapter.name} is a learned prompt, which cannot be merged: choose a LoRA adapter")
    config.inference_mode = True
    older_names = getattr(network, "_checkpoint_conversion_mapping", {})
    adapted = peft.PeftModel(network, config)
    with warnings.catch_warnings(action="ignore"):
        report = adapted.load_adapter(str(path.parent), "default", key_mapping=older_names)
    stored = tensors_in(path)
    faults = [f"{name!r:.100} has no place in it" for name in report.unexpected_keys if not _is_copy(name, stored)]
    faults += [f"{name} is missing" for name in report.missing_keys]
    if faults:
        raise ForerunError(
            f"the adapter {adapter.name} does not fit its base model ({faults[0]}): save it again from that model"
        )
    return adapted


def _is_copy(name: str, stored: Container[str]) -> bool:
    """PEFT saves a trained matrix of embeddings twice, and trained tokens for a tied head as well."""
    if name.endswith(".modules_to_save.weight"):
        return name.replace(".modules_to_save.", ".") in stored
    return name.endswith(".lm_head.token_adapter.trainable_tokens_delta")


def _check_settings(adapter: Repository, model: Model) -> None:
    """PEFT passes over the settings that it does not know, and over a config.json beside the adapter."""
    import peft

    settings = read_json_object(adapter.fetch(ADAPTER))
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(str(settings.get("peft_type")))
    if kind is None:
        raise ForerunError(f"{adapter.name} has the unknown peft_type {settings.get('peft_type')!r:.60}: upgrade peft")
    known = {field.name for field in dataclasses.fields(kind)}
    unknown = [key for key, value in settings.items() if value and key not in known]
    if unknown:
        raise ForerunError(
            f"{ADAPTER} of {adapter.name} sets {unknown[0]!r:.60}, which peft does not know: upgrade peft or remove it"
        )
    if not adapter.has("config.json"):
        return
    trained_with = read_transformers_config(adapter.fetch("config.json").parent).get_text_config()
    base = model.transformers_config.get_text_config()
    for key in _SHAPELESS_SETTINGS:
        if getattr(trained_with, key, None) != getattr(base, key, None):
            raise ForerunError(
                f"config.json of the adapter {adapter.name} differs from its base model's in {key}: "
                "copy the base model's weights beside it to use it, or remove it"
            )
