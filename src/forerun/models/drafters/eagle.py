"""EAGLE (Li et al., 2024) and EAGLE-3 (Li et al., 2025): a decoder layer over the target's states and the tokens."""

from abc import abstractmethod
from typing import Any

from forerun.errors import ForerunError
from forerun.models.drafters.base import Arithmetic, Array, Memory, Network, Settings, matrix, norms, size
from forerun.models.drafters.layer import Layer, gated, gated_shapes, layer_config
from forerun.models.drafters.taps import checked_taps, default_taps
from forerun.models.drafters.unsupported import unsupported
from forerun.models.model import Dimensions

_TABLE = "embed_tokens"


class _Stacked(Network):
    """Only the first layer is special."""

    tables = (_TABLE,)

    def __init__(self, settings: Settings) -> None:
        if settings.get("is_causal") not in (None, True):
            raise unsupported("is_causal", settings["is_causal"])
        self.attention = config = layer_config(settings)
        self.width, self._epsilon = config.hidden_size, config.norm_epsilon
        self._first, *self._later = (Layer(config, index) for index in range(config.layers))
        self._biased = bool(settings.get("qkv_bias"))
        self.shapes = {}
        for layer in self._later:
            self.shapes |= layer.norm_shapes() | layer.attention_shapes(self.width, self._biased) | layer.mlp_shapes()

    def remember(self, a: Arithmetic, memory: Memory, fused: Array, tokens: Any) -> None:
        if self._later:
            self.step(a, memory, fused, tokens, 0)
        else:
            self._first.remember(a, memory, self._input(a, fused, tokens))

    @abstractmethod
    def _input(self, a: Arithmetic, state: Array, tokens: Any) -> Array:
        """What the first layer's attention takes."""

    def _through_later_layers(self, a: Arithmetic, memory: Memory, rows: Array) -> Array:
        for layer in self._later:
            rows = rows + layer.attend(a, memory, layer.norm(a, rows))
            rows = rows + layer.mlp(a, rows)
        return rows


class Eagle(_Stacked):
    """Its output stands in for the target's next final state, and goes through the target's head.

    With `feature_sampler` (FSPAD; Gui et al., 2024), the token gates a wider copy of the state, and the layer has two
    outputs side by side: the next state, and what the head takes.
    """

    kind = "eagle"

    def __init__(self, settings: Settings, target: Dimensions) -> None:
        super().__init__(settings)
        assert self.attention
        target.check_width(self.width)
        self.taps, self._samples = [target.final], bool(settings.get("feature_sampler"))
        if self._samples and self._later:
            raise ForerunError("feature_sampler takes one layer only")
        self.shapes |= matrix("fc", self.width, 2 * self.width, bool(settings.get("bias", True)))
        self.shapes |= self._first.attention_shapes(self.width, self._biased)
        self.shapes |= self._first.mlp_shapes(self.width * (1 + self._samples))
        if self._samples:
            self.shapes |= gated_shapes("sampler", self.attention, self.width) | norms(self.width, "sampler.norm")

    def step(self, a: Arithmetic, memory: Memory, state: Array, tokens: Any, depth: int) -> Array:
        rows = self._input(a, state[:, : self.width], tokens)
        rows = rows + self._first.attend(a, memory, rows)
        rows = (a.join(rows, rows) if self._samples else rows) + self._first.mlp(a, rows)
        return self._through_later_layers(a, memory, rows)

    def read_out(self, a: Arithmetic, state: Array, depth: int) -> Array:
        return state[:, -self.width :]

    def _input(self, a: Arithmetic, state: Array, tokens: Any) -> Array:
        embedded = a.embed(tokens, _TABLE)
        rows = a.linear(a.join(embedded, state), "fc")
        if self._samples:
            rows = rows + gated(a, "sampler", a.norm(embedded, "", 1e-6), a.norm(rows, "sampler.norm", self._epsilon))
        return rows


class Eagle3(_Stacked):
    """The settings are those of vLLM's flat config."""

    kind = "eagle3"

    def __init__(self, settings: Settings, target: Dimensions) -> None:
        super().__init__(settings)
        target.check_width(size(settings, "target_hidden_size", self.width))
        self._normed_residual = bool(settings.get("norm_before_residual"))
        self._passes_on_normed = bool(settings.get("norm_output"))
        self._normed_head = bool(settings.get("norm_before_head", True))  # a key of our own: see migration.py
        self._fuses = bool(settings.get("use_aux_hidden_state", True))
        if self._fuses:
            self.taps = checked_taps(settings.get("eagle_aux_hidden_state_layer_ids") or default_taps(target), target)
            self.shapes |= matrix("fc", self.width, len(self.taps) * target.width)
        else:
            self.taps = [target.final]
            target.check_width(self.width)
        self._input_norms = ["input_norm"] if settings.get("norm_before_fc") else []
        if settings.get("fc_norm"):
            self._input_norms = [f"fc_norm.{place}" for place in range(len(self.taps))]
        self._span = len(self.taps) * target.width // max(1, len(self._input_norms))
        self.shapes |= norms(self._span, *self._input_norms) | norms(self.width, "norm")
        self.shapes |= self._first.norm_shapes() | self._first.norm_shapes("hidden_norm")
        self.shapes |= self._first.attention_shapes(2 * self.width) | self._first.mlp_shapes()

    def fuse(self, a: Arithmetic, states: Array) -> Array:
        if self._input_norms:
            spans = (states[:, start : start + self._span] for start in range(0, states.shape[1], self._span))
            named = zip(spans, self._input_norms, strict=True)
            states = a.join(*(a.norm(span, name, self._epsilon) for span, name in named))
        return a.linear(states, "fc") if self._fuses else states

    def step(self, a: Arithmetic, memory: Memory, state: Array, tokens: Any, depth: int) -> Array:
        both = self._input(a, state, tokens)
        rows = (both[:, self.width :] if self._normed_residual else state) + self._first.attend(a, memory, both)
        rows = self._through_later_layers(a, memory, rows + self._first.mlp(a, rows))
        return a.norm(rows, "norm", self._epsilon) if self._passes_on_normed else rows

    def read_out(self, a: Arithmetic, state: Array, depth: int) -> Array:
        return a.norm(state, "norm", self._epsilon) if self._normed_head and not self._passes_on_normed else state

    def _input(self, a: Arithmetic, state: Array, tokens: Any) -> Array:
        return a.join(self._first.norm(a, a.embed(tokens, _TABLE)), self._first.norm(a, state, "hidden_norm"))
