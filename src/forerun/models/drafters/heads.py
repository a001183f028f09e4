"""Drafters with no attention, which start from the target's last final state."""

import math
from typing import Any

from forerun.errors import check_choice
from forerun.models.drafters.base import HEAD, Arithmetic, Array, Memory, Network, Settings, matrix, size
from forerun.models.model import Dimensions

_KINDS = {"nothing": "medusa", "tokens": "hydra", "state": "redrafter"}
_MOST_HEADS = 32


class Heads(Network):
    """Residual blocks before each head. The names are vLLM's for Medusa.

    `carries` says what a head learns of the guesses before it: nothing (Medusa; Cai et al., 2024), their embeddings
    (Hydra; Ankner et al., 2024), or a recurrent state, with one head for every depth (ReDrafter; Cheng et al., 2024).
    """

    spare_tensors = r"lm_heads\.\d+\.weight"  # copies of a shared head

    def __init__(self, settings: Settings, target: Dimensions) -> None:
        self._carries = check_choice("carries", settings.get("carries", "nothing"), _KINDS)
        self.kind, self.taps = _KINDS[self._carries], [target.final]
        self.width = width = target.check_width(size(settings, "hidden_size", target.width))
        self.depth = size(settings, "num_heads", 5, _MOST_HEADS)
        self.ignores_guesses, self.differs_by_depth = self._carries == "nothing", self._carries != "state"
        self._blocks = size(settings, "num_hidden_layers", 1, 16)
        self._shares_head = bool(settings.get("original_lm_head")) or not self.differs_by_depth
        self.shapes = matrix("recurrence", width, 2 * width, True) if self._carries == "state" else {}
        for head in range(self.depth if self.differs_by_depth else 1):
            if self._carries != "nothing":
                self.shapes |= matrix(f"blocks.{head}.input", width, (head + 2) * width, True)
            for block in range(self._blocks):
                self.shapes |= matrix(
                    f"blocks.{head}.layers.{block}", width, width, bool(settings.get("medusa_fc_bias"))
                )

    def step(self, a: Arithmetic, memory: Memory, state: Array, tokens: Any, depth: int) -> Array:
        if self._carries == "nothing":
            return state
        embedded = a.norm(a.embed(tokens), "", 1e-6)
        if self._carries == "tokens" or depth == 0:
            return a.join(state, embedded)
        recurrent = a.silu(a.linear(a.join(state[:, self.width :], embedded), "recurrence"))
        return a.join(state[:, : self.width], recurrent)

    def read_out(self, a: Arithmetic, state: Array, depth: int) -> Array:
        name = f"blocks.{depth if self.differs_by_depth else 0}"
        rows = state if self._carries == "nothing" else a.linear(state, f"{name}.input")
        for block in range(self._blocks):
            rows = rows + a.silu(a.linear(rows, f"{name}.layers.{block}"))
        return rows

    def head(self, depth: int) -> str:
        return HEAD if self._shares_head else f"lm_heads.{depth}"


class MlpSpeculator(Network):
    """Each stage mixes the last state with a token's embedding (Wertheimer et al., 2024). The names are IBM's."""

    kind, differs_by_depth = "mlp-speculator", True
    spare_tensors = r"(emb|head|proj|ln)\.\d+\.weight|ln\.\d+\.bias"  # copies of tied weights, or later stages

    def __init__(self, settings: Settings, target: Dimensions) -> None:
        inputs = target.check_width(size(settings, "emb_dim", target.width))
        self.width = size(settings, "inner_dim") if settings.get("inner_dim") else inputs
        self.taps, self.depth = [target.final], size(settings, "n_predict", 3, _MOST_HEADS)
        self._tied, self._scales_input = bool(settings.get("tie_weights")), bool(settings.get("scale_input"))
        self._state_weight = 0.5 ** (0.5 / self.depth)
        self._token_weight = math.sqrt((1 - self._state_weight**2) * self.width / 2)
        stages = range(1 if self._tied else self.depth)
        self.tables = [f"emb.{stage}" for stage in stages]
        self.shapes = {f"ln.{stage}.{part}": (self.width,) for stage in stages for part in ("weight", "bias")}
        for stage in range(min(2, self.depth) if self._tied else self.depth):
            self.shapes |= matrix(f"proj.{stage}", self.width, self.width if stage else inputs)

    def fuse(self, a: Arithmetic, states: Array) -> Array:
        return a.norm(states, "", 1e-6) * 0.5**0.5 if self._scales_input else states

    def step(self, a: Arithmetic, memory: Memory, state: Array, tokens: Any, depth: int) -> Array:
        stage, projection = (0, min(depth, 1)) if self._tied else (depth, depth)
        mixed = a.linear(state, f"proj.{projection}") * self._state_weight
        return a.gelu(a.norm(mixed + a.embed(tokens, f"emb.{stage}") * self._token_weight, f"ln.{stage}", 1e-6))

    def read_out(self, a: Arithmetic, state: Array, depth: int) -> Array:
        return state

    def head(self, depth: int) -> str:
        return f"head.{0 if self._tied else depth}"
