"""Granite 4: each layer has Mamba-2 or attention, and then an MLP that every row goes through, experts, or both."""

from dataclasses import replace
from functools import cached_property

from forerun.errors import ForerunError
from forerun.nn.families.granite_moe import GraniteMoe
from forerun.nn.families.hybrid import LINEAR, MOST_MAMBA_SIZE, mamba2, with_new_names
from forerun.nn.layers import GatedMLP, Linear, Sublayer
from forerun.nn.ops import ScanSlot
from forerun.nn.recurrent import MOST_TAPS, Mamba2
from forerun.nn.rope import FULL, LONGEST_CONTEXT
from forerun.nn.settings import Settings
from forerun.nn.weights import Part


class GraniteHybrid(GraniteMoe):
    model_type = "granitemoehybrid"
    keys = (
        *GraniteMoe.keys,
        *("shared_intermediate_size", "position_embedding_type", "layers_block_type", "time_step_limit"),
        *("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv", "mamba_expand"),
        *("mamba_conv_bias", "mamba_proj_bias"),
    )
    defaults = {
        **GraniteMoe.defaults,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
    }
    gguf_architecture = "granitehybrid"
    gguf_tensors = {"mamba.dt_bias": "ssm_dt.bias"}

    def context(self) -> int:
        return super().context() if self._has_rope else min(self.stated_context, LONGEST_CONTEXT)

    def mixer(self, layer: str, index: int) -> Sublayer:
        if self.layer_types[index] == LINEAR:
            return self._mamba(f"{layer}.mamba")
        attention = self.attention(f"{layer}.self_attn", index)
        if not self._has_rope:
            attention.rope = None
        return attention

    def feed_forward(self, layer: str, index: int) -> Sublayer:
        if not self.settings.get("num_local_experts"):
            return self._shared_mlp(layer, f"{layer}.mlp")
        moe = self.moe(layer)
        if self.settings.get("shared_intermediate_size"):
            moe.shared = self._shared_mlp(layer, f"{layer}.mlp.shared_experts")
        return moe

    def tensor_name(self, stored: str) -> str | None:
        """A shared MLP of size 0 is saved as empty tensors."""
        is_empty = ".shared_mlp." in stored and not self.settings.get("shared_intermediate_size")
        return None if is_empty else stored

    @cached_property
    def layer_types(self) -> list[str]:
        listed = self.settings.get("layers_block_type") or self.settings.get("layer_types")
        renamed = Settings(layer_types=with_new_names(listed))
        return renamed.per_layer("layer_types", [LINEAR] * self.layers, (FULL, LINEAR))

    @property
    def _has_rope(self) -> bool:
        return self.settings.get("position_embedding_type") == "rope"

    def _mamba(self, name: str) -> Mamba2:
        settings = self.settings
        if self.activation() != "silu":
            raise settings.unsupported("hidden_act")
        heads = settings.size("mamba_n_heads", most=MOST_MAMBA_SIZE)
        value_width = settings.size(
            "mamba_width", settings.size("mamba_expand") * self.hidden_size, most=heads * MOST_MAMBA_SIZE
        )
        if value_width % heads or settings.get("mamba_d_head") not in (None, "auto", value_width // heads):
            raise ForerunError(f"mamba_n_heads times mamba_d_head must be Mamba's width, {value_width}")
        slot = ScanSlot(
            name,
            heads=heads,
            key_heads=settings.size("mamba_n_groups", most=MOST_MAMBA_SIZE),
            key_dim=settings.size("mamba_d_state", most=MOST_MAMBA_SIZE),
            value_dim=value_width // heads,
        )
        return mamba2(
            settings,
            slot,
            width=self.hidden_size,
            taps=settings.size("mamba_d_conv", most=MOST_TAPS),
            epsilon=self.epsilon,
            conv_bias=settings.flag("mamba_conv_bias"),
            proj_bias=settings.flag("mamba_proj_bias"),
        )

    def _shared_mlp(self, layer: str, name: str) -> GatedMLP:
        """A GGUF file has its three projections under `name`. Safetensors have the first two as one."""
        size = self.settings.size("shared_intermediate_size", most=2**22)
        width = self.hidden_size
        gate_up = Part(f"{layer}.shared_mlp.input_linear.weight", (2 * size, width))
        down = Part(f"{layer}.shared_mlp.output_linear.weight", (width, size))
        return GatedMLP(
            gate_proj=_stored_in(gate_up._replace(rows=range(size)), Linear(f"{name}.gate_proj", width, size)),
            up_proj=_stored_in(gate_up._replace(rows=range(size, 2 * size)), Linear(f"{name}.up_proj", width, size)),
            down_proj=_stored_in(down, Linear(f"{name}.down_proj", size, width)),
            activation=self.activation(),
        )


def _stored_in(part: Part, linear: Linear) -> Linear:
    linear.weight = replace(linear.weight, parts=(part,))
    return linear
