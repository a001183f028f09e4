"""The tensors of a checkpoint in safetensors files."""

import re
from pathlib import Path

from forerun.errors import ForerunError
from forerun.files import read_json_object
from forerun.models.repository import Repository
from forerun.models.tensor_names import by_name, is_harmless
from forerun.models.tensors import Checkpoint, tensors_in

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LONGEST_NAME = 255  # in bytes, on the usual file systems
# Where a model of images and text, such as Gemma 3, keeps its decoder.
_TEXT_SIDE = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


def read_checkpoint(repository: Repository) -> Checkpoint:
    """Downloads the weights. Leaves out the tensors that play no part in generating text."""
    paths = [repository.fetch(filename) for filename in shard_names(repository)]
    found = (item for path in paths for item in tensors_in(path).items())
    needed = ((_TEXT_SIDE.sub("", name), tensor) for name, tensor in found if not is_harmless(name))
    return Checkpoint(repository.name, paths, by_name(needed))


def shard_names(repository: Repository) -> list[str]:
    """The files of weights that transformers would load."""
    filename = _named_weights(repository) or next(filter(repository.has, (SINGLE, INDEX)), None)
    if filename is None:
        raise ForerunError(
            f"{repository.name} has no {SINGLE} in {repository.folder}: "
            "finish its download, or convert it to safetensors (pickled weights are never loaded)"
        )
    if filename.endswith(".safetensors"):
        return [filename]
    index = repository.fetch(filename)
    shards = read_json_object(index).get("weight_map")
    if not (shards and isinstance(shards, dict) and all(_is_file(name, ".safetensors") for name in shards.values())):
        raise ForerunError(f"{index} must have a weight_map that names safetensors files in its own folder")
    return sorted(set(shards.values()))


def has_weights(repository: Repository) -> bool:
    return bool(_named_weights(repository)) or repository.has(SINGLE) or repository.has(INDEX)


def _named_weights(repository: Repository) -> str | None:
    """The file that config.json asks for in place of the usual one."""
    config = repository.read_optional_json("config.json")
    filename = config.get("transformers_weights")
    if filename is not None and not _is_file(filename, ".safetensors", ".safetensors.index.json"):
        raise ForerunError(
            f"transformers_weights in config.json of {repository.name} must name a safetensors file, or its index, "
            f"in the same folder, not {filename!r:.60}"
        )
    return filename


def _is_file(name: object, *suffixes: str) -> bool:
    """Whether this is a plain file name, which cannot lead out of the model's folder."""
    if not (isinstance(name, str) and name.isprintable() and name.endswith(suffixes)):
        return False
    return Path(name).name == name and len(name.encode()) <= _LONGEST_NAME
