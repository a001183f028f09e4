"""Which of a checkpoint's tensors a decoder needs, and under which names.

Each back end refuses a checkpoint with a tensor that it does not use, unless that tensor is listed here as harmless.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from forerun.errors import ForerunError
from forerun.models.tensors import FLOAT_BYTES, Checkpoint, Tensor
from forerun.nn import decoder
from forerun.nn.families.llama import Llama

EMBEDDINGS = f"{decoder.EMBEDDINGS}.weight"
HEAD = f"{decoder.HEAD}.weight"

_HARMLESS = re.compile(
    r"""
      ^v_head\.                                     # the value head that reinforcement learning leaves behind
    | ^(model\.)?(mtp|mtp_layers)\.                 # layers that draft further tokens
    | ^(model\.)?(vision_tower|vision_model|visual|audio_tower|multi_modal_projector)\.  # not used on text
    | ^(model\.)?(embed_vision|embed_audio|vision_embedder|vision_adapter|vision_projection)\.  # nor are these
    | \.(k_scale|v_scale|kv_scale)$                 # for a KV cache in FP8, which ours never is
    | (^|\.)(rotary_emb\.inv_freq|position_ids)$    # constants that older releases of transformers saved
    | \.(attn|attention)\.(bias|masked_bias|causal_mask)$
    """,
    re.VERBOSE,
)
# A decoder that was saved without its head lacks the prefix.
_WITHOUT_PREFIX = re.compile(r"^(?=(embed_tokens\w*|per_layer_\w+|layers|norm)\.)")
_COMPARED_BYTES = 2**20  # at a time, so that they are still in the processor's cache


def is_harmless(name: str) -> bool:
    """Whether the logits of a text are the same without this tensor."""
    return bool(_HARMLESS.search(name))


def by_name(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Raises ForerunError where two tensors have one name and differ, since one of them would be dropped."""
    named: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if name in named and not _same_values(named[name], tensor):
            raise ForerunError(f"{tensor.path} has a second, different {name!r:.100}: download the model again")
        named[name] = tensor
    return named


def named_by_family(tensors: Mapping[str, Tensor], family: Llama) -> dict[str, Tensor]:
    return by_name((name, tensor) for stored, tensor in tensors.items() if (name := family.tensor_name(stored)))


def with_native_names(checkpoint: Checkpoint, tied: bool) -> Checkpoint:
    """The checkpoint as transformers would load it. Afterwards it has a head only if that is a matrix of its own.

    A config that says `tied` is overruled by a head that differs from the embeddings, which merging an adapter leaves.
    """
    tensors = by_name((_WITHOUT_PREFIX.sub("model.", name), tensor) for name, tensor in checkpoint.tensors.items())
    if tied and HEAD in tensors and (EMBEDDINGS not in tensors or _same_values(tensors[EMBEDDINGS], tensors[HEAD])):
        tensors.setdefault(EMBEDDINGS, tensors.pop(HEAD))
    return replace(checkpoint, tensors=tensors)


def _same_values(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.shape or not first.size:
        return False
    same_type = first.dtype == second.dtype
    if not (same_type or (first.dtype in FLOAT_BYTES and second.dtype in FLOAT_BYTES)):
        return False
    # Plain rows of the file, whatever order they are to be read in.
    first = replace(first, paired_rows=0)
    second = replace(second, paired_rows=0)
    read = Tensor.read_rows if same_type else Tensor.read_floats
    rows = first.shape[0]
    step = max(1, _COMPARED_BYTES * rows // first.size)
    pieces = ((start, min(step, rows - start)) for start in range(0, rows, step))
    return all(np.array_equal(read(first, *piece), read(second, *piece)) for piece in pieces)
