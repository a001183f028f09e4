"""Rows from CSV and its kin. One column holds every row's prompt."""

import json
import logging
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from forerun.errors import ForerunError
from forerun.prompts.columns import Columns, listed
from forerun.prompts.header import Header
from forerun.prompts.records import Record, split_records
from forerun.prompts.rows import ID_FIELDS, PROMPT_FIELDS, Row, fold

_NO_DELIMITER = "\x1f"  # the csv module needs one, and text has none of these
_JSON_COLUMNS = ("messages", "turns")
_TEXT_COLUMNS = (*PROMPT_FIELDS, *ID_FIELDS, "system", "regex")
_FRACTIONAL = ("temperature", "_p", "_penalty")  # columns where a comma is a decimal point
_BROKEN_QUOTE = "a quote is not closed, or has text after it: double the quotes in a cell"

log = logging.getLogger("forerun")


def table_rows(
    lines: Sequence[str], header: Header, path: Path, columns: Columns, wanted: Collection[str]
) -> list[Row]:
    prompt_field = _prompt_column(header, path, columns)
    read = columns.read_with(prompt_field, wanted)
    if repeated := [name for name in header.names if name in read and header.names.count(name) > 1]:
        raise ForerunError(f"{path} has two columns named {repeated[0]!r}: rename one. {_columns(header)}")
    width = len(header.names)
    # With one column, a comma in a prompt may not have been quoted.
    is_split = header.delimiter in lines[header.record.last_line - 1] or width > 1
    delimiter = header.delimiter if is_split else _NO_DELIMITER
    # A column may have cells and no heading, as pandas' index does.
    names = [name or f"column {number}" for number, name in enumerate(_padded(header, lines), 1)]
    rows = []
    suspects = []
    for index, record in enumerate(split_records(lines, delimiter, header.record.last_line)):
        is_header_again = width > 1 and [fold(cell) for cell in record.cells] == header.names  # in joined files
        if record.is_broken:
            rows.append(Row(index, record.first_line, problem=_BROKEN_QUOTE, in_table=True))
        elif len(record.cells) > len(names):
            problem = f"it has more cells than the header: quote a cell with {delimiter!r}"
            rows.append(Row(index, record.first_line, problem=problem, in_table=True))
        elif record.cells and not is_header_again:
            cells = {name: cell for name, cell in zip(names, record.cells, strict=False) if cell}
            fields = {name: _value(name, cell, prompt_field) for name, cell in cells.items() if name in read}
            unused = {name: _value(name, cell, prompt_field) for name, cell in cells.items() if name not in read}
            if reason := columns.why_ambiguous(prompt_field, cells):
                raise ForerunError(f"{path}: {reason}. {_columns(header)}")
            rows.append(Row(index, record.first_line, fields, unused, prompt_field, in_table=True))
            if _may_hide_rows(record, lines, header):
                suspects.append(record)
    if suspects:
        log.warning(
            "%s, lines %d to %d, are read as one row, since quotes enclose them. If that is wrong, close the quote",
            path,
            suspects[0].first_line,
            suspects[0].last_line,
        )
    return rows


def _prompt_column(header: Header, path: Path, columns: Columns) -> str:
    if header.rival is header.record:
        raise ForerunError(
            f"{path} may have no header, since line {header.record.first_line} starts with a number: add one, "
            f"or name the column with --prompt-column. {_columns(header)}"
        )
    if header.rival:
        raise ForerunError(
            f"{path} has no header with a column of prompts, unless line {header.rival.first_line} is the header: "
            f"name the column with --prompt-column. {_columns(header)}"
        )
    for name in columns.prompt_names:
        if name in header.names:
            return name
    if columns.prompt is not None:
        raise ForerunError(f"{path} has no column {columns.prompt!r}. {_columns(header)}")
    raise ForerunError(
        f"{path} has no header with a column of prompts: name one with --prompt-column, or call it prompt. "
        f"{_columns(header)}"
    )


def _columns(header: Header) -> str:
    return f"The columns in line {header.record.first_line} are {listed(filter(None, header.record.cells))}"


def _padded(header: Header, lines: Sequence[str]) -> list[str]:
    """The header's names, with a blank one for each delimiter that trails them."""
    last_line = lines[header.record.last_line - 1]
    trailing = last_line[len(last_line.rstrip(f"{header.delimiter} ")) :]
    return header.names + [""] * trailing.count(header.delimiter)


def _may_hide_rows(record: Record, lines: Sequence[str], header: Header) -> bool:
    """Two stray quotes make one valid cell of the rows between them. Each of its lines then looks like a row."""
    if record.first_line == record.last_line or len(header.names) == 1:
        return False
    is_spaced = f"{header.delimiter} " in lines[header.record.first_line - 1]
    between_cells = re.escape(header.delimiter) + ("" if is_spaced else "(?! )")
    spanned = lines[record.first_line - 1 : record.last_line]
    return all(len(re.findall(between_cells, line)) >= len(header.names) - 1 for line in spanned)


def _value(name: str, cell: str, prompt_field: str) -> Any:
    """A cell is text, unless its column holds numbers or JSON."""
    if name not in _JSON_COLUMNS and (name in _TEXT_COLUMNS or name == prompt_field):
        return cell
    is_fractional = name.endswith(_FRACTIONAL)
    if re.fullmatch(r"\d{1,3}\.\d{3}", cell) and not is_fractional:
        return cell  # 1.000 is one or a thousand, so as a count it is refused
    with suppress(ValueError, RecursionError):
        value = json.loads(cell.replace(",", ".") if is_fractional else cell)
        return value if name != "stop" or isinstance(value, list) else cell
    return cell
