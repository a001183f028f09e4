"""A drafter's tensors, mapped from safetensors or from PyTorch's own files."""

from pathlib import Path
from typing import Any

import numpy as np

from forerun.errors import ForerunError, first_line
from forerun.models.repository import Repository
from forerun.models.safetensors_files import INDEX, SINGLE, shard_names
from forerun.models.transformers_config import require_torch
from forerun.stored import Arrays, read_header, view_array

# NumPy has no bfloat16, so those are held as their bits.
_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2", "I64": "<i8", "I32": "<i4", "BOOL": "?", "F64": "<f8"}
_TORCH_FILES = ("pytorch_model.bin", "medusa_lm_head.pt", "medusa_lm_head.bin")
_MEDUSA = "medusa_lm_head.safetensors"


def read_arrays(repository: Repository) -> Arrays:
    if repository.has(SINGLE) or repository.has(INDEX) or repository.has(_MEDUSA):
        names = [_MEDUSA] if repository.has(_MEDUSA) else shard_names(repository)
        return {key: array for name in names for key, array in _mapped(repository.fetch(name)).items()}
    name = next(filter(repository.has, _TORCH_FILES), None)
    if name is None:
        raise ForerunError(f"{repository.name} has no {SINGLE}: finish its download or its training")
    require_torch(f"reading {name} of {repository.name} needs PyTorch")
    return _from_torch(repository.fetch(name))


def has_torch_file(repository: Repository) -> bool:
    return any(map(repository.has, _TORCH_FILES))


def _mapped(path: Path) -> Arrays:
    header, start = read_header(path)
    header.pop("__metadata__", None)
    data = np.memmap(path, np.uint8, "r")
    arrays = {}
    for name, entry in header.items():
        if entry["dtype"] not in _TYPES:
            raise ForerunError(f"{path} stores {name} as {entry['dtype']}: choose an f32, f16 or bf16 checkpoint")
        arrays[name] = view_array(data, start, entry, _TYPES)
    return arrays


def _from_torch(path: Path) -> Arrays:
    import torch

    try:
        state: Any = torch.load(path, map_location="cpu", weights_only=True)  # so that no code in it can run
        tensors = {name: tensor.detach() for name, tensor in state.items()}
        bits = {name: each.view(torch.uint16) for name, each in tensors.items() if each.dtype == torch.bfloat16}
        return {str(name): tensor.numpy() for name, tensor in (tensors | bits).items()}
    except Exception as error:  # a damaged pickle can fail in any way
        cause = "it holds objects" if "weights_only" in str(error) else first_line(error)
        raise ForerunError(f"{path} is not a file of plain tensors ({cause}): convert it to safetensors") from None
