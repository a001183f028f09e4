"""The file of answers. It grows in input order, and a kill at any moment loses no finished row."""

import fcntl
import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from forerun.errors import ForerunError, check_version
from forerun.prompts.rows import Row

VERSION = 1
_START = b'{"index": '
_SYNC_SECONDS = 1.0


def row_keys(rows: Sequence[Row], settings: object) -> list[str]:
    """Each stands for a row and all that decides its answer, so that a resumed run can tell its own lines."""
    job = json.dumps(settings, sort_keys=True)
    texts = (job + json.dumps(row.fields, sort_keys=True) for row in rows)
    return [hashlib.sha256(text.encode()).hexdigest()[:16] for text in texts]


class Answers:
    """A row that finishes before its turn waits in a journal. A line that a kill has torn is dropped and redone."""

    def __init__(self, path: Path, out: BinaryIO, journal: BinaryIO, keys: Sequence[str]) -> None:
        self._path, self._out, self._journal, self._keys = path, out, journal, keys
        self._written = 0
        self._waiting: dict[int, bytes] = {}
        self._synced = time.monotonic()

    def resume(self) -> None:
        """Keeps every answer. Rows that failed are tried again, since they may have been mended."""
        whole, in_journal = 0, 0
        for line, index in self._lines(self._journal):
            in_journal += len(line)
            if index is not None:
                self._waiting[index] = line
        moved, in_order = [], True
        for line, index in self._lines(self._out):
            if in_order := in_order and index == self._written:
                whole, self._written = whole + len(line), self._written + 1
                self._waiting.pop(self._written - 1, None)
            elif index is not None:
                self._waiting[index] = line
                moved.append(line)
        self._journal.truncate(in_journal)
        self._append(self._journal, b"".join(moved))
        os.fsync(self._journal.fileno())
        self._out.truncate(whole)
        self._flush_waiting()

    def unanswered(self) -> list[int]:
        return [index for index in range(self._written, len(self._keys)) if index not in self._waiting]

    def add(self, index: int, result: dict[str, Any]) -> None:
        text = json.dumps({"index": index, **result, "key": self._keys[index], "version": VERSION}, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # some readers end a line at these
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        self._waiting[index] = line = text.encode(errors="backslashreplace") + b"\n"
        if index != self._written:
            self._append(self._journal, line)
        self._flush_waiting()
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        os.fsync(self._journal.fileno())
        os.fsync(self._out.fileno())
        self._synced = time.monotonic()

    def _flush_waiting(self) -> None:
        while self._written in self._waiting:
            self._append(self._out, self._waiting.pop(self._written))
            self._written += 1

    def _append(self, file: BinaryIO, data: bytes) -> None:
        file.write(data)
        file.flush()

    def _lines(self, file: BinaryIO) -> Iterator[tuple[bytes, int | None]]:
        """Each whole line, with its row's index if it holds an answer."""
        advice = "choose another --out, or add --overwrite"
        file.seek(0)
        for line in file:
            if not line.endswith(b"\n") and _is_torn(line):
                return
            try:
                entry = json.loads(line)
                index, key, version, failure = entry["index"], entry["key"], entry["version"], entry.get("error")
            except (ValueError, KeyError, TypeError, RecursionError):
                raise ForerunError(f"{self._path} exists and is not the output of a batch: {advice}") from None
            check_version(self._path, version, VERSION)
            if not failure and not (
                isinstance(index, int) and 0 <= index < len(self._keys) and self._keys[index] == key
            ):
                raise ForerunError(f"{self._path} holds answers to other prompts, or with other options: {advice}")
            yield line, None if failure else index


def _is_torn(line: bytes) -> bool:
    try:
        return "key" in json.loads(line) and line.startswith(_START)  # it lacks only its line's end
    except (ValueError, TypeError, RecursionError):
        return _START.startswith(line[: len(_START)])


@contextmanager
def open_answers(path: Path, keys: Sequence[str], overwrite: bool) -> Iterator[Answers]:
    journal_path = path.with_name(f"{path.name}.journal")
    with ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if is_new := not path.exists():
                overwrite = True  # whoever deleted the answers wants new ones
            out = stack.enter_context(path.open("a+b"))
            fcntl.flock(out, fcntl.LOCK_EX | fcntl.LOCK_NB)
            journal = stack.enter_context(journal_path.open("a+b"))
        except BlockingIOError:
            raise ForerunError(f"another batch is writing {path}: wait for it, or choose another --out") from None
        except OSError as error:
            raise ForerunError(f"cannot write {path}: {error.strerror}") from None
        answers, finished = Answers(path, out, journal, keys), False
        try:
            if overwrite:
                journal.truncate(0)
                out.truncate(0)
            answers.resume()
            yield answers
            answers.sync()
            finished = not answers.unanswered()
        finally:
            if finished or not journal_path.stat().st_size:
                journal_path.unlink()
                if is_new and not path.stat().st_size:
                    path.unlink()
