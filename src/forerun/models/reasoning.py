"""How a reasoning model marks its thinking."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun.models.control_tokens import THINKING_MARKERS
from forerun.models.tokenizer import Tokenizer

_PROMPT_END = 24  # tokens: enough for a marker that is spelt out byte by byte


class Thinking(NamedTuple):
    opening: str
    closing: str
    begun: bool  # the prompt has opened it


def find_thinking(tokenizer: Tokenizer, prompt: Sequence[int], chat: bool) -> Thinking | None:
    """The thinking that may come before the answer. A template turns it off by closing it in the prompt."""
    ending = tokenizer.decode(prompt[-_PROMPT_END:], keep_special=True).rstrip()
    template = tokenizer.chat_template if chat else None
    for opening, closing in THINKING_MARKERS:
        if ending.endswith(opening):
            return Thinking(opening, closing, True)
        if template and not ending.endswith(closing) and (closing in template.source or closing in tokenizer.added):
            return Thinking(opening, closing, False)
    return None
