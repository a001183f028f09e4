"""A PEFT adapter's files: which model it adapts, and to what size of vocabulary."""

import os
import re

from forerun.errors import ForerunError
from forerun.files import read_json_object
from forerun.models.repository import ADAPTER, Repository
from forerun.models.safetensors_files import has_weights
from forerun.models.tensors import tensors_in

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# PEFT saves these matrices whole once tokens have been added. They have a row for each token.
_VOCABULARY_MATRIX = re.compile(
    r"\.(embed_tokens|embed_in|wte|word_embeddings|shared|lm_head|embed_out)\.(token_adapter\.)?(base_layer\.)?weight$"
)


def find_base(adapter: Repository) -> Repository:
    """As in transformers, a folder that also holds a whole model is its own base, and a hub repository never is."""
    if not adapter.has(ADAPTER_WEIGHTS):
        raise ForerunError(
            f"{adapter.name} has an {ADAPTER} and no {ADAPTER_WEIGHTS}: finish its download, convert it to "
            f"safetensors (pickled weights are never loaded), or remove {ADAPTER} if the adapter is already merged"
        )
    if _is_folder(adapter.name) and adapter.has("config.json") and has_weights(adapter):
        return adapter
    settings = read_json_object(adapter.fetch(ADAPTER))
    name = settings.get("base_model_name_or_path")
    if not isinstance(name, str):
        raise ForerunError(f"{ADAPTER} of {adapter.name} must name its model in base_model_name_or_path")
    if settings.get("revision") and not _is_folder(name):
        name = f"{name}@{settings['revision']}"
    try:
        base = Repository(name)
    except ForerunError as error:
        raise ForerunError(f"the base model of the adapter {adapter.name}: {error}") from None
    if base.has(ADAPTER) and base.folder != adapter.folder:
        raise ForerunError(f"{adapter.name} adapts {base.name}, which is an adapter too: merge that one first")
    return base


def adapted_vocab_size(adapter: Repository) -> int | None:
    """None if the adapter keeps its base model's vocabulary. Downloads the adapter's weights."""
    for name, tensor in tensors_in(adapter.fetch(ADAPTER_WEIGHTS)).items():
        if _VOCABULARY_MATRIX.search(name) and len(tensor.shape) == 2 and tensor.size:
            return tensor.shape[0]
    return None


def _is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112 - pathlib's raise for some bad names
