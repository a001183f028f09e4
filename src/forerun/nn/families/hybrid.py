"""What the families share that mix attention with convolutions or with Mamba-2."""

import math

from forerun.errors import ForerunError, check_integer, check_number
from forerun.nn.layers import Linear
from forerun.nn.ops import ScanSlot
from forerun.nn.recurrent import NO_STEP_LIMITS, Conv, Mamba2, TimeStep
from forerun.nn.rope import FULL
from forerun.nn.settings import Settings
from forerun.nn.weights import Weight

LINEAR = "linear_attention"
MOST_MAMBA_SIZE = 1024  # of heads, groups, and either side of a head's state
_OLD_LAYER_TYPES = {"mamba": LINEAR, "attention": FULL}
_INFINITY = {"__float__": "Infinity"}  # as transformers writes it


def layers_with(settings: Settings, key: str) -> list[bool]:
    """A GGUF header may list a size for each layer, with 0 where the layer lacks that part.

    This replaces the list with the one size, and returns which layers have it.
    """
    layers = settings["num_hidden_layers"]
    sizes = settings.get(key)
    if not isinstance(sizes, list):
        return [bool(sizes)] * layers
    if len(sizes) < layers:
        raise ForerunError(f"{key} lists {len(sizes)} layers, and the model has {layers}: choose another file")
    sizes = [check_integer(key, size, 0) for size in sizes[:layers]]
    if len(set(sizes) - {0}) > 1:
        raise settings.unsupported(key)
    settings[key] = max(sizes) or None
    return [size > 0 for size in sizes]


def has_tensor(settings: Settings, ending: str) -> bool:
    """In any layer of a GGUF file."""
    return any(name.endswith(ending) for name in settings["tensor_shapes"])


def with_new_names(layer_types: object) -> object:
    """Published configs have the names that transformers used before."""
    if not isinstance(layer_types, list):
        return layer_types
    return [_OLD_LAYER_TYPES.get(str(kind), kind) for kind in layer_types]


def mamba2(
    settings: Settings, slot: ScanSlot, *, width: int, taps: int, epsilon: float, conv_bias: bool, proj_bias: bool
) -> Mamba2:
    """The slot has the layer's name, and `width` is the model's."""
    name, heads, groups = slot.name, slot.heads, slot.key_heads
    if heads % groups:
        raise ForerunError(f"Mamba's {heads} heads must be a multiple of its {groups} groups")
    value_width = heads * slot.value_dim
    channels = value_width + 2 * groups * slot.key_dim
    is_gguf = "tensor_shapes" in settings
    return Mamba2(
        in_proj=Linear(f"{name}.in_proj", width, value_width + channels + heads, proj_bias),
        conv=Conv(f"{name}.conv1d", channels, taps, conv_bias),
        time_step=TimeStep(name, heads),
        step_limits=_step_limits(settings),
        skip=Weight(f"{name}.D", (heads,)),
        norm=Weight(f"{name}.norm.weight", (groups, value_width // groups) if is_gguf else (value_width,)),
        epsilon=epsilon,
        out_proj=Linear(f"{name}.out_proj", value_width, width, proj_bias),
        slot=slot,
    )


def _step_limits(settings: Settings) -> tuple[float, float]:
    key = "time_step_limit"
    limits = settings.get(key) or NO_STEP_LIMITS
    if not isinstance(limits, list | tuple) or len(limits) != 2:
        raise ForerunError(f"{key} must be a list of two numbers, not {limits!r:.60}")
    low = check_number(key, limits[0], 0, 1e9)
    return low, math.inf if limits[1] == _INFINITY else check_number(key, limits[1], low, math.inf)
