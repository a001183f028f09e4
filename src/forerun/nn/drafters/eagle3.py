"""EAGLE-3 (Li et al., 2025): one decoder layer over a token and a mix of three of the target's hidden states."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from forerun.nn.decoder import Dimensions
from forerun.nn.drafters.base import EMBEDDINGS, Description, Design, Network, Training
from forerun.nn.drafters.layer import DecoderLayer, Layers, new_layer_config, with_speculators_layer
from forerun.nn.drafters.taps import checked_taps, default_taps, shifted
from forerun.nn.drafters.unsupported import check_causal
from forerun.nn.layers import Linear, RMSNorm
from forerun.nn.ops import Array, Ops
from forerun.nn.settings import Settings
from forerun.tree import Floats

_TAPS = "eagle_aux_hidden_state_layer_ids"
_QWEN_TENSORS = ("layers.0.self_attn.q_norm.weight", "layers.0.self_attn.q_proj.bias")


class Eagle3(Network):
    """It reads the formats of its authors, SpecForge, vLLM and the speculators package."""

    kind = "eagle3"
    description = Description("8 nodes from a layer over three fused states", "EAGLE-3, Li et al., 2025")
    training = Training(objectives=("coral", "griffin"), unroll_depth=3, learns_head=True, works_in_targets_space=False)
    speculators_type = "eagle3"
    tables = (EMBEDDINGS,)

    def __init__(self, settings: Settings, tensors: Collection[str], target: Dimensions, window: int) -> None:
        super().__init__(settings, tensors, target, window)
        settings = _as_in_vllm(settings, tensors)
        check_causal(settings)
        layers = Layers(settings, window)
        family = layers.family
        self.width = family.hidden_size
        target.check_width(settings.size("target_hidden_size", self.width))
        self.norms_residual = bool(settings.get("norm_before_residual"))
        self.norms_state = bool(settings.get("norm_output"))
        # A key of our own, for drafters of version 1: see models/drafters/migration.py.
        self.norms_head_input = bool(settings.get("norm_before_head", True)) and not self.norms_state

        self.fc = None
        if settings.get("use_aux_hidden_state", True):
            self.taps = checked_taps(settings.get(_TAPS) or default_taps(target), target)
            self.fc = Linear("fc", len(self.taps) * target.width, self.width)
        else:
            self.taps = [target.final]
            target.check_width(self.width)
        self.input_norms: list[RMSNorm] = []
        if settings.get("fc_norm"):
            self.input_norms = [family.norm(f"fc_norm.{tap}", target.width) for tap in range(len(self.taps))]
        elif settings.get("norm_before_fc"):
            self.input_norms = [family.norm("input_norm", len(self.taps) * target.width)]
        self.norm = family.norm("norm")
        self.token_norm = family.norm("layers.0.input_layernorm")
        self.state_norm = family.norm("layers.0.hidden_norm")
        self.attention = layers.attention(0, inputs=2 * self.width)
        self.mlp = layers.mlp(0)
        self.later_layers = [DecoderLayer(layers, index) for index in range(1, family.layers)]

    @classmethod
    def recognises(cls, config: Mapping[str, Any], tensors: Collection[str]) -> bool:
        return "draft_vocab_size" in config or "layers.0.hidden_norm.weight" in tensors

    @classmethod
    def new_config(cls, design: Design) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLMEagle3"],
            **new_layer_config(design),
            "draft_vocab_size": design.vocabulary,
            "norm_before_residual": False,
            _TAPS: default_taps(design.target),
        }

    def fuse(self, ops: Ops, states: Array) -> Array:
        if self.input_norms:
            span = states.shape[1] // len(self.input_norms)
            parts = [norm(ops, states[:, at * span : (at + 1) * span]) for at, norm in enumerate(self.input_norms)]
            states = ops.concat(*parts)
        return self.fc(ops, states) if self.fc else states

    def write_context(self, ops: Ops, fused: Array) -> None:
        if self.later_layers:
            super().write_context(ops, fused)
        else:
            self.attention.write_kv(ops, self._token_and_state(ops, fused))

    def step(self, ops: Ops, state: Array, depth: int) -> Array:
        token_and_state = self._token_and_state(ops, state)
        residual = token_and_state[:, self.width :] if self.norms_residual else state
        x = self.mlp(ops, residual + self.attention(ops, token_and_state))
        for layer in self.later_layers:
            x = layer(ops, x)
        return self.norm(ops, x) if self.norms_state else x

    def read_out(self, ops: Ops, state: Array, depth: int) -> Array:
        return self.norm(ops, state) if self.norms_head_input else state

    def _token_and_state(self, ops: Ops, state: Array) -> Array:
        return ops.concat(self.token_norm(ops, self.embed(ops)), self.state_norm(ops, state))

    def initial_weights(self, random: Mapping[str, Floats]) -> Mapping[str, Floats]:
        """It sees its own token only by attending to itself, which random weights would take long to learn."""
        q_proj, k_proj, v_proj, o_proj = (f"layers.0.self_attn.{part}_proj.weight" for part in "qkvo")
        token_as_values = np.eye(*random[v_proj].shape, dtype=np.float32)
        token_as_values[:, self.width :] = 0
        return {
            q_proj: random[k_proj],
            v_proj: token_as_values,
            o_proj: np.eye(*random[o_proj].shape, dtype=np.float32),
        }

    @classmethod
    def usual_name(cls, stored: str) -> str:
        return re.sub(r"^midlayer\.", "layers.0.", super().usual_name(stored))

    def stored_name(self, name: str) -> str:
        """SGLang knows only "midlayer"."""
        return name if "speculators_model_type" in self.settings else name.replace("layers.0.", "midlayer.")


def _as_in_vllm(config: Settings, tensors: Collection[str]) -> Settings:
    """Any of the formats, with the keys of vLLM's flat config."""
    if "speculators_model_type" in config:
        return Settings({"norm_before_residual": True, **with_speculators_layer(config)})  # vLLM's default there
    settings = Settings(config)
    nested = config.get("eagle_config") or {}
    if not config.get(_TAPS):  # SpecForge counts a layer's output, where the others count its input
        settings[_TAPS] = shifted(nested.get(_TAPS), 1)
    settings["use_aux_hidden_state"] = nested.get("use_aux_hidden_state", True)
    settings["norm_before_fc"] = config.get("norm_before_fc") or nested.get("norm_before_fc")
    # SpecForge builds a Llama layer whatever the model_type, which may be the target's.
    is_specforge = config.get("architectures") == ["LlamaForCausalLMEagle3"]
    if is_specforge and config.get("model_type") != "mistral" and not any(name in tensors for name in _QWEN_TENSORS):
        settings["model_type"] = "llama"
    return settings
