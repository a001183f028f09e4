"""A drafter that fills a block of masked positions in one pass (ParallelSpec; Xiao et al., 2024), as DFlash's does."""

from typing import Any

from forerun.errors import ForerunError, check_integer
from forerun.models.drafters.base import Arithmetic, Array, Memory, Network, Settings, matrix, norms, size
from forerun.models.drafters.layer import Layer, layer_config
from forerun.models.drafters.taps import checked_taps
from forerun.models.model import Dimensions

_TABLE = "embed_tokens"


class Block(Network):
    """Every layer takes its keys and values of the text straight from the target's fused states."""

    kind, shift, ignores_guesses, tables = "parallel", 0, True, (_TABLE,)

    def __init__(self, settings: Settings, target: Dimensions) -> None:
        if not isinstance(nested := settings.get("dflash_config"), dict):
            raise ForerunError("dflash_config must be a JSON object")
        settings = {**settings, **{key: value for key, value in nested.items() if value is not None}}
        self.attention = config = layer_config(settings)
        self.width, self._epsilon = config.hidden_size, config.norm_epsilon
        target.check_width(size(settings, "target_hidden_size", self.width))
        if size(settings, "num_target_layers", target.layers) != target.layers:
            raise ForerunError(f"its target has {settings['num_target_layers']} layers, and this one {target.layers}")
        self.taps = _taps(settings, config.layers, target)
        self._mask = check_integer("mask_token_id", settings.get("mask_token_id"), 0, target.vocabulary - 1)
        self.block = check_integer("block_size", settings.get("block_size"), 2, 64)
        self.depth = self.block - (not settings.get("sample_from_anchor"))
        self._layers = [Layer(config, index) for index in range(config.layers)]
        self._mutual = [not _is_causal(settings, slides=layer.window > 0) for layer in config.attention]
        self.shapes = matrix("fc", self.width, len(self.taps) * target.width) | norms(self.width, "hidden_norm", "norm")
        for layer in self._layers:
            self.shapes |= layer.norm_shapes() | layer.attention_shapes(self.width) | layer.mlp_shapes()

    def fuse(self, a: Arithmetic, states: Array) -> Array:
        return a.norm(a.linear(states, "fc"), "hidden_norm", self._epsilon)

    def remember(self, a: Arithmetic, memory: Memory, fused: Array, tokens: Any) -> None:
        for layer in self._layers:
            layer.remember(a, memory, fused)

    def step(self, a: Arithmetic, memory: Memory, state: Array, tokens: Any, depth: int) -> Array:
        rows = a.embed(tokens, _TABLE)
        for layer, mutual in zip(self._layers, self._mutual, strict=True):
            rows = rows + layer.attend(a, memory, layer.norm(a, rows), mutual)
            rows = rows + layer.mlp(a, rows)
        return rows

    def read_out(self, a: Arithmetic, state: Array, depth: int) -> Array:
        return a.norm(state, "norm", self._epsilon)

    def block_of(self, root: int) -> list[int]:
        return [root, *[self._mask] * (self.block - 1)]


def _is_causal(settings: Settings, slides: bool) -> bool:
    """Whether a layer's rows see only the rows before them in the block. The keys rank as in vLLM."""
    for key in ("is_causal", "causal"):
        if (stated := settings.get(key)) is not None:
            if not isinstance(stated, bool):
                raise ForerunError(f"{key} must be true or false, not {stated!r:.60}")
            return stated
    return slides and not settings.get("sliding_window_non_causal")


def _taps(settings: Settings, layers: int, target: Dimensions) -> list[int]:
    """DFlash's ids count a layer's output, and vLLM's its input."""
    if outputs := settings.get("target_layer_ids"):
        return checked_taps(outputs, target, 1)
    if inputs := settings.get("eagle_aux_hidden_state_layer_ids"):
        return checked_taps(inputs, target)
    return checked_taps(_spread(layers, target.layers), target, 1)


def _spread(count: int, layers: int) -> list[int]:
    return [round(1 + place * (layers - 4) / (count - 1)) for place in range(count)] if count > 1 else [layers // 2]
