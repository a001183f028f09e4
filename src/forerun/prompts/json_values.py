"""Splits a file's text into JSON values with the json module, and says at which line one is wrong."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from forerun.errors import ForerunError
from forerun.prompts.rows import fold

# An object with a key, or an array of objects or of strings. Prose may begin with a bracket, too.
_START = re.compile(r'\s*(\{\s*"|\[\s*(\{\s*"|\[\s*\{|"[^\n]*"\s*[,\]]))')
_NEXT_LINE = re.compile(r"[^\s,][^\n]*")  # after any blank lines, and any comma between two values


class Entry(NamedTuple):
    line: int
    value: Any = None
    problem: str | None = None


class ObjectWithRepeats(dict[str, Any]):
    """An object that gives a key two values. The json module would keep the last without a word."""

    repeated: set[str]  # folded


def _make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    plain = dict(pairs)
    if len(plain) == len(pairs):
        return plain
    with_repeats = ObjectWithRepeats(plain)
    with_repeats.repeated = {fold(key) for key, value in pairs if plain[key] != value}
    return with_repeats


_DECODER = json.JSONDecoder(object_pairs_hook=_make_object)


def looks_like_json(text: str) -> bool:
    return _START.match(text) is not None


def only_value(text: str, path: Path, is_json_lines: bool) -> Any:
    """The file's one value, or None if it may be a sequence of values. Raises ForerunError if it is neither."""
    text = text.rstrip()
    if text.endswith("]"):
        items = text.removesuffix("]").rstrip()
        if items.endswith(","):  # JSON forbids the comma that people leave there
            text = items.removesuffix(",") + "]"
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        first_line = text.lstrip().partition("\n")[0].rstrip(", \t")
        opens_array = first_line.startswith("[") and not first_line.endswith("]")
        opens_with_comment = first_line.startswith(("//", "#")) and not is_json_lines
        if opens_array or opens_with_comment:
            raise _invalid(path, error, 1) from None
        return None


def sequence_of_values(text: str, path: Path) -> Iterator[Entry]:
    """As in JSON Lines, where a line that is not JSON spoils only itself. A lone brace opens an indented object."""
    line_number = 1
    start = end = 0  # of the last value
    while found := _NEXT_LINE.search(text, end):
        line_number += text.count("\n", start, found.start())
        start, end = found.span()
        line = found[0].rstrip(", \t")
        spans_lines = line == "{"
        try:
            if spans_lines:
                value, end = _DECODER.raw_decode(text, start)
            else:
                value = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            if spans_lines:  # there is no telling where the next value starts
                raise _invalid(path, error, line_number) from None
            yield Entry(line_number, problem=f"not valid JSON: {_reason(error)}")
        else:
            yield Entry(line_number, value)


def _invalid(path: Path, error: Exception, line: int) -> ForerunError:
    if isinstance(error, json.JSONDecodeError) and error.pos >= len(error.doc.rstrip()):
        return ForerunError(f"{path} ends inside its JSON, at line {error.lineno}: it may have been cut short")
    return ForerunError(f"{path}, line {getattr(error, 'lineno', line)}: not valid JSON: {_reason(error)}")


def _reason(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else "it is too deep, or a number is too long"
