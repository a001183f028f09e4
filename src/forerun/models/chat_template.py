"""Renders a model's chat template as transformers does."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import TemplateError, meta

from forerun.errors import ForerunError, TooLongError, check_choice, first_line
from forerun.models.control_tokens import unescape
from forerun.models.damage import LFS_POINTER
from forerun.models.template_sandbox import Sandbox, generate

Message = Mapping[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")
_LONGEST_CAUSE = 500  # characters of a template's error


def check_role(message: Message, number: int) -> None:
    """A template writes the role between its control tokens, and the model has met no others."""
    if message["role"] not in ROLES:
        try:
            check_choice("role", message["role"], ROLES)
        except ForerunError as error:
            raise ForerunError(f"message {number} has the {error}") from None


def check_messages(messages: Sequence[Message]) -> None:
    for number, message in enumerate(messages, 1):
        if not (isinstance(message.get("role"), str) and isinstance(message.get("content"), str)):
            raise ForerunError(f"message {number} needs a 'role' and a 'content', both strings")
        check_role(message, number)


def check_downloaded(source: str) -> None:
    if source.startswith(LFS_POINTER):
        raise ForerunError("the model's chat template is a Git LFS pointer: download it again, or run `git lfs pull`")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _as_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        check_downloaded(source)
        sandbox = Sandbox()
        sandbox.globals.update(
            special_tokens, raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern)
        )
        self.source = source
        try:
            tree = sandbox.parse(source)
            self.variables = meta.find_undeclared_variables(tree)
            self._template = sandbox.with_limits(tree)
        except (TemplateError, SyntaxError, RecursionError) as error:
            raise ForerunError(f"the model's chat template is broken ({first_line(error)}): use a raw prompt") from None
        if "messages" not in self.variables:
            raise ForerunError("the model's chat template leaves out the messages: download it again")

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """Control tokens in the inputs come out as they are: Tokenizer.encode_chat keeps them apart."""
        return self._render(list(map(_as_parts, messages)) if self._needs_parts else messages, variables)

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates for images look only at a list of parts, and drop a plain string without a word."""
        probe = {"role": "user", "content": "Is this seen?"}
        for message in (probe, _as_parts(probe)):
            with suppress(ForerunError):
                if probe["content"] in self._render([message], None):
                    return message is not probe
        return False

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any] | None) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return "".join(generate(self._template, {**defaults, **(variables or {}), "messages": messages}))
        except TooLongError:
            raise
        except Exception as error:  # a template can raise whatever Python's operators do
            cause = unescape(first_line(error))[:_LONGEST_CAUSE]  # it may quote a whole message
            raise ForerunError(f"the model's chat template refused the messages: {cause}") from None
