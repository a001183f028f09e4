"""Rows from JSON: an array, an object that holds one, or a sequence of values as in JSON Lines."""

import json
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from forerun.errors import ForerunError
from forerun.prompts.columns import Columns, listed
from forerun.prompts.rows import ID_FIELDS, Row, fold, is_blank

_START = re.compile(r'\s*(\{\s*"|\[\s*(\{\s*"|\[\s*\{|"[^\n]*"\s*[,\]]))')
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_CONVERSATION_FIELDS = ("messages", "turns")
_NOT_A_ROW = 'a row must be a string or an object such as {"prompt": "..."}'

log = logging.getLogger("forerun")


class _Entry(NamedTuple):
    line: int
    value: Any = None
    problem: str | None = None


class _Repeating(dict[str, Any]):
    """An object that gives a key two values. The json module would keep the last without a word."""

    repeated: set[str]


def _make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    plain = dict(pairs)
    if len(plain) == len(pairs):
        return plain
    repeating = _Repeating(plain)
    repeating.repeated = {fold(key) for key, value in pairs if plain[key] != value}
    return repeating


_DECODER = json.JSONDecoder(object_pairs_hook=_make_object)


def looks_like_json(text: str) -> bool:
    return _START.match(text) is not None


def json_rows(text: str, path: Path, one_on_each_line: bool, columns: Columns, wanted: Collection[str]) -> list[Row]:
    items = _array(text, path, one_on_each_line, columns, wanted)
    if items is None:
        entries = list(_sequence(text, path))
    else:
        entries = [_Entry(number, item) for number, item in enumerate(items, 1)]
    objects = [{fold(key) for key in entry.value} for entry in entries if isinstance(entry.value, dict)]
    if columns.prompt is not None and not any(columns.prompt in keys for keys in objects):
        names = listed(key for entry in entries if isinstance(entry.value, dict) for key in entry.value)
        raise ForerunError(f"{path} has no field {columns.prompt!r}. Its rows have {names or 'no fields'}")
    prompt_names = _prompt_names(objects, columns)
    return [_row(index, entry, items is not None, prompt_names, columns, wanted) for index, entry in enumerate(entries)]


def _array(
    text: str, path: Path, one_on_each_line: bool, columns: Columns, wanted: Collection[str]
) -> list[Any] | None:
    """The items, if the file is one array of rows."""
    text = text.rstrip()
    if text.endswith("]") and (last_item := text[:-1].rstrip()).endswith(","):
        text = last_item[:-1] + "]"  # JSON forbids the comma that people leave there
    try:
        whole = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        first_line = text.lstrip().partition("\n")[0].rstrip(", \t")
        opens_array = first_line.startswith("[") and not first_line.endswith("]")
        if opens_array or (first_line.startswith(("//", "#")) and not one_on_each_line):
            raise _invalid(path, error, 1) from None
        return None
    if isinstance(whole, list):
        return None if _is_conversation(whole) else whole
    if not isinstance(whole, dict) or one_on_each_line:
        return None
    lists = [key for key, value in whole.items() if isinstance(value, list)]
    if len(lists) != 1 or any(fold(key) in (*columns.prompt_names, "body") for key in whole):
        return None
    others = [key for key in whole if key != lists[0]]  # as in {"title": "...", "prompts": [...]}
    if misplaced := [key for key in others if fold(key) in columns.read_with(None, wanted) - set(ID_FIELDS)]:
        raise ForerunError(f"{path} has {listed(misplaced)} outside its rows: give that in each row, or as an option")
    if others:
        log.warning("%s: the rows are in %s. Not used: %s", path, listed(lists), listed(others))
    return list(whole[lists[0]])


def _sequence(text: str, path: Path) -> Iterator[_Entry]:
    """A line that is not JSON spoils its own row only, unless it is part of an object that spans several."""
    line, at = 1, 0
    while (start := _skip_between_values(text, at)) < len(text):
        line += text.count("\n", at, start)
        at = text.find("\n", start) + 1 or len(text)
        own_line = text[start:at].rstrip(", \t\n")
        try:
            if own_line == "{":
                value, at = _DECODER.raw_decode(text, start)
            else:
                value = _DECODER.decode(own_line)
        except (ValueError, RecursionError) as error:
            if own_line == "{":  # there is no telling where the next row starts
                raise _invalid(path, error, line) from None
            yield _Entry(line, problem=f"not valid JSON: {_reason(error)}")
        else:
            yield _Entry(line, value)
        line += text.count("\n", start, at)


def _skip_between_values(text: str, at: int) -> int:
    between = _BETWEEN_VALUES.match(text, at)
    return between.end() if between else at


def _invalid(path: Path, error: Exception, line: int) -> ForerunError:
    if isinstance(error, json.JSONDecodeError) and error.pos >= len(error.doc.rstrip()):
        return ForerunError(f"{path} ends inside its JSON, at line {error.lineno}: it may have been cut short")
    return ForerunError(f"{path}, line {getattr(error, 'lineno', line)}: not valid JSON: {_reason(error)}")


def _reason(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else "it is too deep, or a number is too long"


def _prompt_names(objects: list[set[str]], columns: Columns) -> list[str]:
    """A text field that stands beside a likelier prompt in one row is data in every row."""
    passed_over = set()
    for keys in objects:
        passed_over.update([name for name in columns.prompt_names if name in keys][1:])
    return [name for name in columns.prompt_names if name not in passed_over or name in _CONVERSATION_FIELDS]


def _row(
    index: int, entry: _Entry, in_array: bool, prompt_names: list[str], columns: Columns, wanted: Collection[str]
) -> Row:
    value = entry.value
    if isinstance(value, str) or _is_conversation(value):
        name = "prompt" if isinstance(value, str) else "messages"
        return Row(index, entry.line, {name: value}, prompt_field=name, in_array=in_array)
    if not isinstance(value, dict):
        return Row(index, entry.line, problem=entry.problem or _NOT_A_ROW, in_array=in_array)
    given = {fold(key): item for key, item in value.items()}
    filled = [name for name, item in given.items() if not is_blank(item)]
    prompt_field = _prompt_field(given, filled, prompt_names, columns)
    read = columns.read_with(prompt_field, wanted)
    if prompt_field == "body" and isinstance(given["body"], dict):
        read |= {"url", "method"}
    problem = columns.why_ambiguous(prompt_field, filled)
    repeated = {fold(key) for key, item in value.items() if given[fold(key)] is not item}
    if twice := read & (repeated | getattr(value, "repeated", set())):
        problem = f"it gives {listed(sorted(twice))} twice: keep one"
    fields = {name: item for name, item in given.items() if name in read}
    unused = {name: item for name, item in given.items() if name not in read}
    return Row(index, entry.line, fields, unused, prompt_field, problem, in_array=in_array)


def _prompt_field(given: dict[str, Any], filled: list[str], prompt_names: list[str], columns: Columns) -> str | None:
    present = [name for name in prompt_names if name in given]
    body = given.get("body")
    may_be_request = columns.prompt in (None, "body") and "body" not in columns.ignored
    if may_be_request and isinstance(body, dict) and ("messages" in body or "prompt" in body or not present):
        return "body"  # OpenAI's batch format
    return next((name for name in present if name in filled), present[0] if present else None)


def _is_conversation(value: object) -> bool:
    messages = value if isinstance(value, list) else ()
    return bool(messages) and all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in messages)
