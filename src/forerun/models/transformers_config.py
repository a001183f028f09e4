"""Asks transformers about a model that the native back end does not run."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from forerun.errors import ForerunError, check_integer, first_line
from forerun.nn.rope import FULL, LONGEST_CONTEXT, scaled_context

_LENGTHS = ("max_target_positions", "max_position_embeddings", "max_seq_len", "seq_length")
_UNSTATED_CONTEXT = 2048  # for a model without positions
_PLACEHOLDERS = ("image_token_id", "image_token_index")


class Traits(NamedTuple):
    """How a model differs from one that continues text."""

    has_encoder: bool = False
    decoder_start: int | None = None
    sound_bins: int = 0  # of the spectrogram that its encoder takes
    encoder_rows: int = 0  # if that is always as long
    placeholders: frozenset[int] = frozenset()  # the tokens that images take the place of


def require_torch(reason: str) -> None:
    if not (find_spec("torch") and find_spec("transformers")):
        raise ForerunError(f"{reason}: install forerun[torch]")


def read_transformers_config(folder: Path) -> Any:
    import transformers

    try:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # a config's own checks raise whatever they like
        raise ForerunError(f"transformers cannot read {folder / 'config.json'}: {first_line(error)}") from None


def traits_of(config: Any) -> Traits:
    if not config.is_encoder_decoder:
        if not hasattr(config, "vision_config"):
            return Traits()
        named = (getattr(config, name, None) for name in _PLACEHOLDERS)
        return Traits(placeholders=frozenset(token for token in named if isinstance(token, int)))
    start = getattr(config, "decoder_start_token_id", None)
    if config.model_type == "whisper":
        return Traits(
            has_encoder=True,
            decoder_start=start,
            sound_bins=config.num_mel_bins,
            encoder_rows=config.max_source_positions,
        )
    return Traits(has_encoder=True, decoder_start=start)


def vocabulary_and_context(config: Any) -> tuple[int, int]:
    text = config.get_text_config(decoder=True)
    stated = next(filter(None, (getattr(text, name, None) for name in _LENGTHS)), _UNSTATED_CONTEXT)
    rope = getattr(text, "rope_parameters", None) or {}
    is_by_layer_type = FULL in rope
    if is_by_layer_type:
        rope = rope[FULL] or {}
    elif getattr(text, "original_max_position_embeddings", None):
        rope = {**rope, "original_max_position_embeddings": text.original_max_position_embeddings}
    context = scaled_context(rope, check_integer("max_position_embeddings", stated, 2, 2**53), is_by_layer_type)
    vocab_size = check_integer("vocab_size", getattr(text, "vocab_size", None), 1, 2**24)
    return vocab_size, min(context, LONGEST_CONTEXT)
