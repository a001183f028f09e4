"""A small network that gives one number: a chance of acceptance, a draft's length, or a judgement."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from forerun.errors import ForerunError, UnavailableError
from forerun.models.drafters.record import Record
from forerun.stored import StoredFormat
from forerun.tree import Floats

KINDS = ("specdec++", "disco", "adaeagle", "judge")
FILE = "head.safetensors"
STORED = StoredFormat("decision head", 1)


def decide(weights: Mapping[str, Any], features: Any, silu: Callable[[Any], Any]) -> Any:
    """Residual blocks, or with none a linear model. The arrays are NumPy's or PyTorch's."""
    rows = (features - weights["mean"]) * weights["scale"]
    if "input.weight" in weights:
        rows = rows @ weights["input.weight"].T
    block_tensors = [name for name in weights if name.startswith("blocks.")]  # a weight and a bias for each
    for block in range(len(block_tensors) // 2):
        rows = rows + silu(rows @ weights[f"blocks.{block}.weight"].T + weights[f"blocks.{block}.bias"])
    return rows @ weights["output.weight"] + weights["output.bias"]


def silu(rows: Floats) -> Floats:
    return rows * sigmoid(rows)


def sigmoid(rows: Floats) -> Floats:
    return np.asarray(0.5 * np.tanh(0.5 * rows) + 0.5)


class DecisionHead:
    def __init__(self, path: Path, record: Record) -> None:
        self.name = str(path.parent)
        self.kind = record.kind
        _, self._weights = STORED.read(path)
        try:
            self.inputs = len(self._weights["mean"])
            (_,) = self(np.zeros((1, self.inputs), np.float32))
        except (KeyError, TypeError, ValueError):
            raise STORED.damaged(path) from None

    def __call__(self, features: Floats) -> Floats:
        if features.shape[1] != self.inputs:
            raise ForerunError(f"the head in {self.name} was trained beside another drafter: train it again")
        return np.asarray(decide(self._weights, features, silu))

    def expect(self, *kinds: str) -> "DecisionHead":
        """Returns this head. Raises UnavailableError if it is of another kind."""
        if self.kind not in kinds:
            raise UnavailableError(
                f"{self.name} is a head for the recipe {self.kind}: speculate with that", worth_a_notice=True
            )
        return self
