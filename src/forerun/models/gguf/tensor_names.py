"""A GGUF file's tensors, under the names that transformers gives them. The gguf package knows which is which."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from forerun.models.tensor_names import by_name
from forerun.models.tensors import FLOAT_BYTES, Tensor
from forerun.nn.decoder import Decoder
from forerun.nn.families.llama import Llama
from forerun.nn.weights import Weight

# These are settings of RoPE, stored as tensors.
ROPE_FACTORS = "rope_freqs.weight"
SHORT_FACTORS = "rope_factors_short.weight"
LONG_FACTORS = "rope_factors_long.weight"
_VISION_PREFIXES = ("v.", "mm.")
_BLOCK = re.compile(r"blk\.(\d{1,6})\.")
_IN_LAYER = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<rest>.+)")
_OF_EXPERTS = re.compile(r"(\w+\.)?experts\.(?P<projection>\w+)_proj\.(?P<kind>weight|bias)")


def with_transformers_names(tensors: Mapping[str, Tensor], family: Llama, decoder: Decoder) -> dict[str, Tensor]:
    """A tensor that the decoder has no weight for keeps its own name, and is refused later."""
    weights = _weights_by_gguf_name(family, decoder)
    drafting_layers = range(family.layers, family.layers + family.settings.get("drafting_layers", 0))
    named = []
    for name, tensor in _unfused(tensors, weights):
        is_for_drafting = (block := _BLOCK.match(name)) and int(block[1]) in drafting_layers
        if name in (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS) or name.startswith(_VISION_PREFIXES) or is_for_drafting:
            continue
        if family.gguf_interleaves_rope and (".attn_q." in name or ".attn_k." in name):
            tensor = replace(tensor, paired_rows=family.head_dim)
        named.append((weights[name].name if name in weights else name, tensor))
    return by_name(named)


def _weights_by_gguf_name(family: Llama, decoder: Decoder) -> dict[str, Weight]:
    """A tensor that holds several weights counts as one."""
    import gguf

    number = next((number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == family.gguf_architecture), None)
    names = gguf.get_tensor_name_map(number or gguf.MODEL_ARCH.LLAMA, family.layers)
    weights = decoder.find(Weight)
    holders = [
        Weight(part.name, (math.prod(part.shape[:-1]), part.shape[-1])) for weight in weights for part in weight.parts
    ]
    found = {}
    for weight in (*holders, *weights):
        if name := _listed_name(weight.name, family) or names.get_name(weight.name, (".weight", ".bias")):
            found[name] = weight
    return found | {"output.weight": decoder.head.weight}  # the package lists no head for Gemma 2


def _listed_name(name: str, family: Llama) -> str | None:
    """The names that a family lists itself, and those of experts, which are the same in every family."""
    in_layer = _IN_LAYER.fullmatch(name)
    if not in_layer:
        return family.gguf_tensors.get(name)
    rest = family.gguf_tensors.get(in_layer["rest"])
    if not rest and (experts := _OF_EXPERTS.fullmatch(in_layer["rest"])):
        rest = f"ffn_{experts['projection']}_exps.{experts['kind']}"
    return rest and f"blk.{in_layer['layer']}.{rest}"


def _unfused(tensors: Mapping[str, Tensor], weights: Mapping[str, Weight]) -> Iterator[tuple[str, Tensor]]:
    """Takes apart the queries, keys and values that llama.cpp's converter stacks under --fuse-qkv."""
    for name, tensor in tensors.items():
        parts = [name.replace(".attn_qkv.", f".attn_{part}.") for part in "qkv"]
        is_stacked = name not in weights and all(part in weights for part in parts)
        has_rows = len(tensor.shape) == 2 or tensor.dtype in FLOAT_BYTES
        if not (is_stacked and has_rows and tensor.shape[0] == sum(weights[part].shape[0] for part in parts)):
            yield name, tensor
            continue
        offset = tensor.offset
        for part in parts:
            rows = weights[part].shape[0]
            size = rows * tensor.row_bytes
            yield part, replace(tensor, offset=offset, shape=(rows, *tensor.shape[1:]), size=size)
            offset += size
