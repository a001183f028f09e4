"""The text of files and folders, for an index."""

import os
from collections.abc import Iterator
from pathlib import Path

from forerun.errors import ForerunError
from forerun.files import read_text
from forerun.prompts.reader import JSON_LINES_SUFFIXES, JSON_SUFFIXES, TABLE_SUFFIXES, read_rows
from forerun.prompts.rows import Row

# The tokenizer needs about a hundred times a text's size in memory, so long files go in pieces.
_PIECE = 2**16


def read_pieces(paths: list[Path], skipped: list[str]) -> Iterator[str]:
    return (piece for text in _documents(paths, skipped) for piece in _pieces(text))


def _documents(paths: list[Path], skipped: list[str]) -> Iterator[str]:
    """A file that was named must be readable. One that is found in a folder may be skipped."""
    for path in paths:
        if not path.is_dir():
            yield from _texts(path)
            continue
        for folder, subfolders, names in os.walk(path, onerror=lambda error: skipped.append(str(error))):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            for file in (Path(folder, name) for name in sorted(names) if not name.startswith(".")):
                try:
                    yield from _texts(file) if file.is_file() else ()
                except ForerunError as error:
                    skipped.append(str(error))


def _texts(path: Path) -> list[str]:
    """A JSON or CSV file that holds no prompts or answers is data like any other, and is indexed as text."""
    if (suffix := path.suffix.lower()) in (*JSON_SUFFIXES, *TABLE_SUFFIXES):
        try:
            return [text.encode(errors="replace").decode() for row in read_rows(path) for text in _row_texts(row, path)]
        except ForerunError:
            if suffix in JSON_LINES_SUFFIXES:
                raise
    return [read_text(path)]


def _row_texts(row: Row, path: Path) -> list[str]:
    """Its answers, or failing that its prompt."""
    if isinstance(text := row.fields.get("text"), str) or row.fields.get("error"):
        return [text or ""]
    try:
        if isinstance(prompt := row.prompt(), str):
            return [prompt]
        answers = [message for message in prompt if message.get("role") == "assistant"]
        texts = [message.get("content") or "" for message in answers or prompt]
        if not all(isinstance(text, str) for text in texts):
            raise ForerunError("the contents of its messages must be strings")
    except ForerunError as error:
        raise ForerunError(f"{path}, line {row.line}: {error}") from None
    return texts


def _pieces(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        end = start + _PIECE
        if end < len(text):
            end = text.rfind("\n", start + _PIECE // 2, end) + 1 or end
        if not text[start:end].isspace():
            yield text[start:end]
        start = end
