"""forerun.json: what a folder from `forerun train` is, and which target it was made for."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from forerun.errors import ForerunError, check_integer, check_version
from forerun.files import atomic_writer, read_json_object
from forerun.models.model import Model
from forerun.models.repository import Repository
from forerun.nn.weights import Weight

FILE = "forerun.json"
VERSION = 2
_FINAL_NORM = re.compile(r"(^|\.)(norm|ln_f|norm_f|final_layer_?norm)\.weight$")
_MARKS = 32  # weights of the final norm, by which a target is recognised


@dataclass(frozen=True)
class Target:
    name: str
    tokenizer: str
    layers: int
    width: int
    marks: list[float]  # the first weights of the final norm, which no quantiser touches

    @classmethod
    def of(cls, model: Model) -> "Target":
        return cls(model.name, model.tokenizer.digest, model.dimensions.layers, model.dimensions.width, _marks(model))

    def difference(self, model: Model) -> str | None:
        layers, width, _ = model.dimensions
        if (self.layers, self.width) != (layers, width):
            return f"{layers} layers of width {width} in place of {self.layers} of {self.width}"
        if model.live:
            return None
        # A GGUF file renames some tokens, so there the weights alone must tell.
        if model.repository and self.tokenizer not in ("", model.tokenizer.digest):
            return "another tokenizer"
        marks = _marks(model)
        alike = len(marks) != len(self.marks) or np.allclose(marks, self.marks, rtol=0.01, atol=1e-3)
        return None if alike else "other weights"


@dataclass(frozen=True)
class Record:
    kind: str
    target: Target
    window: int = 0  # of the text, that it was trained to attend to
    vocabulary: list[int] = field(default_factory=list)  # that it was trained to guess, if its format does not say
    drafter: str | None = None  # that a decision head was trained beside: a hub name, or a path from its own folder
    training: Mapping[str, Any] = field(default_factory=dict)  # for people
    version: int = VERSION  # version 1 has the same fields, but read some keys of config.json in another way

    def check(self, model: Model, name: str) -> None:
        """Raises ForerunError unless `model` is the target that this was trained for."""
        difference = self.target.difference(model)
        if difference:
            raise ForerunError(
                f"{name} was trained for {self.target.name}, and {model.name} has {difference}: "
                "use that model, or train a drafter for this one"
            )

    def write(self, folder: Path) -> None:
        with atomic_writer(folder / FILE) as file:
            file.write(json.dumps(asdict(self)).encode())


def read_record(repository: Repository) -> Record | None:
    if not repository.has(FILE):
        return None
    path = repository.fetch(FILE)
    fields = read_json_object(path)
    version = check_integer(f"the version in {path}", fields.get("version"), 1)
    check_version(path, max(version, VERSION), VERSION)
    try:
        record = Record(**{**fields, "target": Target(**fields["target"])})
        check_integer("window", record.window, 0, 2**23)
        is_valid = (
            isinstance(record.kind, str)
            and isinstance(record.drafter, str | None)
            and all(type(token) is int for token in record.vocabulary)
            and all(isinstance(mark, int | float) for mark in record.target.marks)
        )
    except (KeyError, TypeError, ForerunError):
        is_valid = False
    if not is_valid:
        raise ForerunError(f"{path} is damaged: copy the drafter again")
    return record


def _marks(model: Model) -> list[float]:
    tensors = {} if model.live else model.checkpoint.tensors
    names = [name for name in tensors if _FINAL_NORM.search(name) and not re.search(r"\.\d+\.", name)]
    if not names:
        return []
    offset = (
        model.decoder.norm.find(Weight)[0].offset if model.checkpoint.is_gguf else 0
    )  # which its converter has added
    return [float(value) - offset for value in tensors[min(names)].read_floats()[:_MARKS]]
