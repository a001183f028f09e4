"""A batch's rows and settings: all that decides its answers."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from forerun.api.openai.completions import DEFAULT_MAX_TOKENS
from forerun.api.openai.routes import COMPLETIONS
from forerun.api.request import Json
from forerun.engine.settings import Settings
from forerun.prompts.rows import Row

VERSION = 2
"""Of a line of answers. version1.py reads the one before."""

_OWN_FIELDS = ("index", "key", "settings", "version")


@dataclass(frozen=True)
class Setup:
    """What is known only once the model has loaded."""

    settings: Settings
    context: int
    max_tokens: int | None  # unless a row gives its own
    has_grammar: bool  # likewise
    is_lossy: bool


@dataclass(frozen=True)
class Job:
    """A row's position is its place in `rows`. That differs from its index below a blank row."""

    rows: Sequence[Row]
    setup: Setup
    version1_settings: object = None

    @cached_property
    def keys(self) -> list[str]:
        """Each stands for what is read of a row, so that its answer is known wherever the row has moved."""
        texts = (json.dumps([row.prompt_field, row.problem, sorted(row.fields.items())]) for row in self.rows)
        return [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts]

    def line(self, position: int, result: Json) -> Json:
        """The line of output for a new result, or for a line that an earlier run wrote."""
        fields = {name: value for name, value in result.items() if name not in _OWN_FIELDS}
        if self.is_cut(position, result):
            fields["cut"] = True
        stamp = {"key": self.keys[position], "settings": self.setup.settings, "version": VERSION}
        return {"index": self.rows[position].index, **fields, **stamp}

    def is_cut(self, position: int, result: Json) -> bool:
        """Half of a JSON value, or of a tool call, is no answer."""
        has_grammar = self._has_grammar(_request(self.rows[position]))
        return any(has_grammar or "tool_calls" in choice for choice in _at_limit(result))

    def would_go_further(self, position: int, result: Json) -> bool:
        """Whether an answer ended at a token limit, or at the end of a context, that is higher in this run."""
        row = self.rows[position]
        request = _request(row)
        default = self.setup.max_tokens or (DEFAULT_MAX_TOKENS if is_completion(row) else self.setup.context)
        limits = (request.get("max_completion_tokens"), request.get("max_tokens"), default)
        limit = next(value for value in limits if isinstance(value, int | float))
        room = min(limit, self.setup.context - _count(result, "prompt_tokens"))
        return any(_count(choice, "completion_tokens") < room for choice in _at_limit(result))

    def _has_grammar(self, request: Json) -> bool:
        if request.get("regex") or request.get("json_mode") or request.get("json_schema") is not None:
            return True
        if request.get("tool_choice") not in (None, "auto", "none"):
            return True
        response_format = request.get("response_format")
        return response_format.get("type") != "text" if isinstance(response_format, dict) else self.setup.has_grammar


def is_completion(row: Row) -> bool:
    """Whether it is a request to /v1/completions, in OpenAI's batch format."""
    if row.body is None:
        return False
    url = row.fields.get("url")
    return bool(url == COMPLETIONS.path) if url else "messages" not in row.body


def _request(row: Row) -> Json:
    return row.fields if row.body is None else row.body


def _at_limit(result: Json) -> list[Json]:
    choices = result.get("choices")
    choices = choices if isinstance(choices, list) else [result]
    return [choice for choice in choices if isinstance(choice, dict) and choice.get("finish_reason") == "length"]


def _count(result: Json, name: str) -> int:
    count = result.get(name)
    return count if isinstance(count, int) else 0
