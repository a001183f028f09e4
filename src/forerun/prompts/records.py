"""Splits delimited text into records, with the csv module."""

import csv
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# The csv module refuses a cell of over 128 kB unless told otherwise. This is the most that it takes everywhere.
LONGEST_CELL = 2**31 - 1


class Record(NamedTuple):
    first_line: int  # from 1
    last_line: int
    cells: list[str]  # stripped, up to the last that is filled
    is_broken: bool = False  # a quote is not closed, or has text after it


def split_records(lines: Sequence[str], delimiter: str, after_line: int = 0) -> Iterator[Record]:
    """A broken record costs one line, and the next starts on the line below."""
    csv.field_size_limit(LONGEST_CELL)
    while after_line < len(lines):
        following = (lines[at] + "\n" for at in range(after_line, len(lines)))
        reader = csv.reader(following, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:
            record = Record(after_line + 1, after_line + 1, [], is_broken=True)
        else:
            while cells and not cells[-1]:
                cells.pop()
            record = Record(after_line + 1, after_line + reader.line_num, cells)
        yield record
        after_line = record.last_line
