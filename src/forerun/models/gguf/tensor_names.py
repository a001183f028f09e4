"""A GGUF file's tensors, under the names that transformers gives them. The gguf package knows which is which."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from forerun.models.tensor_names import by_name
from forerun.models.tensors import FLOAT_BYTES, Tensor
from forerun.nn.decoder import Decoder
from forerun.nn.families import GGUF_FAMILIES
from forerun.nn.ops import KvSlot, Weight

# These are settings of RoPE, stored as tensors.
ROPE_FACTORS = "rope_freqs.weight"
SHORT_FACTORS = "rope_factors_short.weight"
LONG_FACTORS = "rope_factors_long.weight"
_VISION_PREFIXES = ("v.", "mm.")


def with_transformers_names(tensors: Mapping[str, Tensor], architecture: str, decoder: Decoder) -> dict[str, Tensor]:
    """A tensor that the decoder has no weight for keeps its own name, and is refused later."""
    weights = _weights_by_gguf_name(architecture, decoder)
    head_dim = decoder.find(KvSlot)[0].head_dim
    is_interleaved = GGUF_FAMILIES[architecture].gguf_interleaves_rope
    named = []
    for name, tensor in _unfused(tensors, weights):
        if name in (ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS) or name.startswith(_VISION_PREFIXES):
            continue
        if is_interleaved and (".attn_q." in name or ".attn_k." in name):
            tensor = replace(tensor, paired_rows=head_dim)
        named.append((weights[name].name if name in weights else name, tensor))
    return by_name(named)


def _weights_by_gguf_name(architecture: str, decoder: Decoder) -> dict[str, Weight]:
    import gguf

    number = next(number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, len(decoder.layers))
    weights = {names.get_name(weight.name, (".weight", ".bias")): weight for weight in decoder.find(Weight)}
    return weights | {"output.weight": decoder.head.weight}  # the package lists no head for Gemma 2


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
