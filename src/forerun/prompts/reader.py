"""Reads JSON Lines, a JSON array, CSV or plain text. A row that cannot be read says why, and the others go on."""

import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from forerun.errors import ForerunError
from forerun.files import decode_text, read_bytes
from forerun.prompts.columns import Columns, listed
from forerun.prompts.header import find_header
from forerun.prompts.json_rows import json_rows
from forerun.prompts.json_values import looks_like_json
from forerun.prompts.rows import Row, is_blank
from forerun.prompts.tables import table_rows

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
JSON_SUFFIXES = (*JSON_LINES_SUFFIXES, ".json")
TABLE_SUFFIXES = (".csv", ".tsv")
_ARCHIVE_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b")  # xlsx, xls, Parquet and gzip
_UNDECODED = re.compile("[\udc80-\udcff]")
_FENCED = re.compile(r"```\w*(\n.*\n)```\s*", re.DOTALL)

log = logging.getLogger("forerun")


def read_rows(
    path: Path,
    wanted: Collection[str] = (),
    columns: Columns | None = None,
    wanted_in_table: Collection[str] | None = None,
    needs_notice: Callable[[Row], bool] = lambda _: True,
) -> list[Row]:
    """`wanted` names the fields that the command reads beside the prompt. A notice names the others, in the rows
    that `needs_notice` picks.

    Raises ForerunError if the file cannot be read, has no rows, or leaves it unclear where the prompts are.
    """
    text = _read(path)
    if wanted_in_table is None:
        wanted_in_table = wanted
    rows = _split(text, path, columns or Columns(), wanted, wanted_in_table) if text.strip() else []
    if not rows:
        raise ForerunError(f"{path} holds no prompts")
    _name_unused(list(filter(needs_notice, rows)), path)
    if not _UNDECODED.search(text):
        return rows
    problem = "it is not UTF-8 text: save the file as UTF-8"
    return [replace(row, fields={}, problem=problem) if _has_stray_bytes(row) else row for row in rows]


def _has_stray_bytes(row: Row) -> bool:
    """`repr` escapes a surrogate, however deep it lies."""
    return "\\udc" in repr(row.fields)


def _read(path: Path) -> str:
    """Stray bytes in UTF-8 become surrogates, so that they spoil their own row only."""
    data = read_bytes(path)
    if data.startswith(_ARCHIVE_MARKS):
        raise ForerunError(f"{path} is a spreadsheet or an archive: save it as CSV or JSON Lines")
    text = decode_text(data, path, errors="surrogateescape")
    text = text.replace("\n\ufeff", "\n")  # files joined end to end
    fenced = _FENCED.fullmatch(text)  # copied from a chat
    return fenced[1] if fenced else text


def _split(
    text: str, path: Path, columns: Columns, wanted: Collection[str], wanted_in_table: Collection[str]
) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES or looks_like_json(text):
        return json_rows(text, path, suffix in JSON_LINES_SUFFIXES, columns, wanted)
    lines = text.split("\n")
    header = find_header(lines, columns.prompt_names, trust_name=columns.prompt is not None)
    # Spreadsheets also save tables as .txt, but there a line of prose must not pass for a header.
    is_table = suffix in TABLE_SUFFIXES or columns.prompt is not None
    if header and (is_table or header.is_unmistakable):
        return table_rows(lines, header, path, columns, wanted_in_table)
    if is_table:
        raise ForerunError(f"{path} has no header with a column of prompts")
    return [
        Row(index, index + 1, {"prompt": line.strip()}, prompt_field="prompt")
        for index, line in enumerate(lines)
        if line.strip()
    ]


def _name_unused(rows: Sequence[Row], path: Path) -> None:
    unused = listed(name for row in rows for name, value in row.unused.items() if not is_blank(value))
    sources = listed(row.prompt_field for row in rows if row.prompt_field)
    if unused and sources:
        log.warning("%s: the prompts are in %s. Not used: %s", path, sources, unused)
