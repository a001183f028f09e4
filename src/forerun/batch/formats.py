"""Lines of answers as JSON Lines and as CSV. Both are read back, so that a run can resume from either."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from forerun.api.request import Json
from forerun.errors import ForerunError
from forerun.prompts.records import LONGEST_CELL
from forerun.prompts.rows import ID_FIELDS, Row

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip")
_JSON_START = b'{"index": '
_COUNTS = ("index", "prompt_tokens", "completion_tokens")
_ANSWER_COLUMNS = ("text", "finish_reason", "prompt_tokens", "completion_tokens")
# What a spreadsheet would take for a formula. Text that only looks guarded is guarded too, so that it can be read back.
_FORMULA = re.compile(r"'*([\t\r]|\s*[-+=@\uff0d\uff0b\uff1d\uff20])")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?", re.ASCII)


class ForeignFileError(Exception):
    """The file holds something other than answers."""


class Format(Protocol):
    header: bytes

    def encode(self, line: Json) -> bytes: ...

    def read(self, path: Path) -> Iterator[Any]:
        """Leaves out a last line that a kill has torn. Raises ForeignFileError for any other fault."""


def format_for(path: Path, rows: Sequence[Row]) -> Format:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise ForerunError(f"--out cannot be a {suffix} file: end its name in .csv, .tsv or .jsonl")
    if suffix not in _DELIMITERS:
        return JsonLines()
    return Table(_DELIMITERS[suffix], [name for name in ID_FIELDS if any(name in row.fields for row in rows)])


class JsonLines:
    header = b""

    def encode(self, line: Json) -> bytes:
        text = json.dumps(line, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # some readers end a line at these
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        return text.encode(errors="backslashreplace") + b"\n"

    def read(self, path: Path) -> Iterator[Any]:
        with path.open("rb") as file:
            for data in filter(bytes.strip, file):
                try:
                    yield json.loads(data)
                except (ValueError, RecursionError):
                    is_torn = not data.endswith(b"\n") and _JSON_START.startswith(data[: len(_JSON_START)])
                    if not is_torn:
                        raise ForeignFileError from None


class Table:
    """The fields that people read have columns. The last column holds all the others, as JSON."""

    def __init__(self, delimiter: str, id_fields: Sequence[str]) -> None:
        self._delimiter = delimiter
        self._columns = ["index", *id_fields, *_ANSWER_COLUMNS]
        # Without the mark, Excel reads UTF-8 as a Windows code page.
        self.header = codecs.BOM_UTF8 + self._record([*self._columns, "error", "details"])

    def encode(self, line: Json) -> bytes:
        error = line.get("error")
        cells = [*(line.get(name) for name in self._columns), error["message"] if error else None]
        details = {name: value for name, value in line.items() if name not in self._columns}
        return self._record([*map(_guarded, cells), json.dumps(details, ensure_ascii=False)])

    def read(self, path: Path) -> Iterator[Any]:
        with path.open("rb") as file:
            start = file.read(len(self.header) + 1)
        if self.header.startswith(start):
            return
        if start.startswith(b"{"):  # version 1 was JSON Lines under any name
            yield from JsonLines().read(path)
            return
        csv.field_size_limit(LONGEST_CELL)
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            records = csv.reader(file, delimiter=self._delimiter, strict=True)
            try:
                names = next(records, [])
                if [name for name in names if name not in ID_FIELDS] != ["index", *_ANSWER_COLUMNS, "error", "details"]:
                    raise ForeignFileError
            except csv.Error:
                raise ForeignFileError from None
            try:
                for cells in filter(any, records):
                    yield _line(dict(zip(names, cells, strict=True)))
            except (csv.Error, ValueError, TypeError, RecursionError):
                if file.read(1):  # only the last record can be torn
                    raise ForeignFileError from None

    def _record(self, cells: Sequence[object]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter).writerow(cells)
        return text.getvalue().encode(errors="backslashreplace")


def _line(cells: dict[str, str]) -> Json:
    details = json.loads(cells.pop("details"))
    del cells["error"]
    filled = {name: cell for name, cell in cells.items() if cell or name == "text"}
    values = {name: int(cell) if name in _COUNTS else _unguarded(cell) for name, cell in filled.items()}
    return {**values, **details}


def _guarded(cell: object) -> object:
    """An apostrophe in front makes a spreadsheet show a cell as text."""
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NEGATIVE_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
