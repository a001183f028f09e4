"""What a model makes of a prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True, eq=False)
class Attachment:
    """What a model takes beside the tokens that it continues: an encoder's text or sound, or images."""

    inputs: Mapping[str, Any]  # arrays, named as transformers' model takes them
    tokens: Sequence[int] = ()  # of an encoder's text
    span: int = 0  # with images, the prompt's length: they are prefilled in one pass with all of it
    encoded: Mapping[object, Any] = field(default_factory=dict)  # encoders' outputs that are known already, by model


Opening = Sequence[Sequence[int]]
"""Tokens that an answer is forced to start with. At each position, it takes the likeliest of those listed."""


class ModelInput(NamedTuple):
    """A prompt as the model takes it: the tokens that it continues, and anything that comes with them."""

    tokens: list[int]
    attachment: Attachment | None = None
    opening: Opening = ()
