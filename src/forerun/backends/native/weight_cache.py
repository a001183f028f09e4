"""Packed weights on disk, which later starts map instead of packing them again.

A copy is LAYOUT-CONTENT.packed, named by digests of how it is packed and of the checkpoint's files. Beside it,
LAYOUT-CONTENT.digest holds the copy's own digest, and its time of modification is the copy's last use.

A copy is known by `files_identity`, like a model: it is read whole only when its size, times, inode or a few samples
have changed. So damage that leaves all of those as they were, such as a failing disk's, is not seen.
"""

import fcntl
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from forerun import _core
from forerun.errors import ForerunError
from forerun.files import atomic_writer, cache_folder, read_errors
from forerun.machine import format_size, parse_size
from forerun.models.identity import files_identity

# Raise this when a tensor of the same description comes to be read differently. Changes to the core need no new one.
VERSION = 5

CAP_VARIABLE = "FORERUN_WEIGHT_CACHE_SIZE"
_USUAL_CAP = "30GB"
# Less than this is packed in a few hundredths of a second.
SMALLEST_KEPT = 32 * 10**6
# A copy leaves this much of its disk free, or a tenth of a small disk.
_SPARE_DISK = 10 * 10**9
# Linux gives a file huge pages only if it is written in whole ones.
_WRITE_BYTES = 2**24
_SAMPLE_BYTES = 4096
_NAME_DIGITS = 24
# Nothing else in the folder is ever removed. Earlier releases wrote .q8 and .q4 files.
_OUR_FILE = re.compile(r"[0-9a-f]{24}(-[0-9a-f]{24})?\.(packed|digest|q8|q4)")

log = logging.getLogger("forerun")


def weight_cache_cap() -> int:
    return parse_size(CAP_VARIABLE, os.environ.get(CAP_VARIABLE) or _USUAL_CAP)


class PackedCopy:
    """One checkpoint in one layout: the bytes of an arena, and then `flag_count` bytes of the packer's."""

    def __init__(self, sources: Sequence[Path], layout: object, arena_bytes: int, flag_count: int) -> None:
        self.folder = cache_folder().absolute() / "weights"
        self._cap = weight_cache_cap()
        self._sources = [source.absolute() for source in sources]
        self._states = _states_of(self._sources)
        self._arena_bytes = arena_bytes
        self._size = arena_bytes + flag_count
        # The samples tell a model from its fine-tunes, so that a first start need not wait for the whole digest.
        described = repr((VERSION, layout, [_sample_of(source) for source in self._sources]))
        self._layout = hashlib.sha256(described.encode()).hexdigest()[:_NAME_DIGITS]

    def open(self) -> tuple[_core.Arena, bytes] | None:
        """The mapped arena and the flags, or None unless there is a sound copy."""
        try:
            return self._map() if any(self.folder.glob(f"{self._layout}-*.packed")) else None
        except (OSError, ForerunError, MemoryError):  # the last where the file system cannot map
            return None

    def write(self, arena: _core.Arena, flags: bytes) -> None:
        """A failure is only logged."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with _writers_lock(self.folder):
                if not self.open():  # another process may have been first
                    self._write(arena, flags)
        except (OSError, ForerunError) as error:
            log.warning("The packed weights are not kept (%s). Set FORERUN_CACHE to a folder with room", str(error))

    @cached_property
    def _path(self) -> Path:
        return self.folder / f"{self._layout}-{files_identity(self._sources)[:_NAME_DIGITS]}.packed"

    def _map(self) -> tuple[_core.Arena, bytes] | None:
        note = self._path.with_suffix(".digest")
        with self._path.open("rb") as file:
            with suppress(OSError):  # it marks the copy as in use, for as long as it is mapped
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            state = os.fstat(file.fileno())
            is_sound = state.st_size == self._size and note.read_bytes() == files_identity([self._path]).encode()
            if not is_sound:
                log.warning("%s is damaged, so the weights are packed again", self._path)
                note.unlink()
                return None
            if not os.path.samestat(state, self._path.stat()):  # then it was its replacement that was checked
                return None
            with suppress(OSError):
                os.utime(note)
            flags = os.pread(file.fileno(), self._size - self._arena_bytes, self._arena_bytes)
            return _core.Arena(file.fileno(), self._arena_bytes), flags

    def _write(self, arena: _core.Arena, flags: bytes) -> None:
        path = self._path
        if _states_of(self._sources) != self._states:
            return  # what was packed may not be what has just been hashed
        _remove(path)
        for partial in self.folder.glob(".*.packed.*.partial"):  # a living writer would hold the lock
            partial.unlink(missing_ok=True)
        _make_room(self.folder, self._size, self._cap)
        data = arena.bytes().data
        with atomic_writer(path) as file:
            for start in range(0, len(data), _WRITE_BYTES):
                file.write(data[start : start + _WRITE_BYTES])
            file.write(flags)
        with atomic_writer(path.with_suffix(".digest")) as file:
            file.write(files_identity([path]).encode())


def trim_weight_cache() -> None:
    """Brings the folder under a cap that has been lowered."""
    cap = weight_cache_cap()
    with suppress(OSError):
        copies = _copies_in(cache_folder() / "weights")
        for copy in _least_used(copies, sum(copy.size for copy in copies) - cap):
            _remove(copy.path)


class _Copy(NamedTuple):
    last_use: float
    size: int
    path: Path


def _make_room(folder: Path, size: int, cap: int) -> None:
    """Removes copies until one of this size fits. Raises ForerunError, and removes none, if it cannot."""
    copies = _copies_in(folder)
    disk = shutil.disk_usage(folder)
    spare = min(_SPARE_DISK, disk.total // 10)
    over_the_cap = sum(copy.size for copy in copies) + size - cap
    over_the_disk = size + spare - disk.free
    unwanted = _least_used(copies, max(over_the_cap, over_the_disk))
    freed = sum(copy.size for copy in unwanted)
    if freed < over_the_disk:
        raise ForerunError(f"they would leave less than {format_size(spare)} free in {folder}")
    if freed < over_the_cap:
        raise ForerunError(f"the models in use fill the {format_size(cap)} of {CAP_VARIABLE}")
    for copy in unwanted:
        _remove(copy.path)


def _copies_in(folder: Path) -> list[_Copy]:
    copies = []
    for path in folder.iterdir():
        if _OUR_FILE.fullmatch(path.name) and path.suffix != ".digest":
            note = path.with_suffix(".digest")
            with suppress(FileNotFoundError):  # another process has removed it
                last_use = (note if note.exists() else path).stat().st_mtime
                copies.append(_Copy(last_use, path.stat().st_size, path))
    return copies


def _least_used(copies: Sequence[_Copy], size: int) -> list[_Copy]:
    """Enough to free `size` bytes, if those that are not mapped are enough."""
    chosen = []
    for copy in sorted(copies):
        if size > 0 and not _is_mapped(copy.path):
            chosen.append(copy)
            size -= copy.size
    return chosen


def _is_mapped(path: Path) -> bool:
    """Removing such a copy would do no harm, but it would free no space either."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _remove(path: Path) -> None:
    path.with_suffix(".digest").unlink(missing_ok=True)
    path.unlink(missing_ok=True)


@contextmanager
def _writers_lock(folder: Path) -> Iterator[None]:
    """Writers take turns, so that two cannot count on the same room. Readers never wait."""
    with (folder / ".lock").open("ab") as file:
        with suppress(OSError):  # a file system without locks
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):  # closing is not enough, if a forked child shares the descriptor
                fcntl.flock(file, fcntl.LOCK_UN)


def _states_of(paths: Sequence[Path]) -> list[tuple[int, ...]]:
    states: list[tuple[int, ...]] = []
    for path in paths:
        with read_errors(path):
            state = path.stat()
        states.append((state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino))
    return states


def _sample_of(path: Path) -> bytes:
    with read_errors(path), path.open("rb") as file:
        return os.pread(file.fileno(), _SAMPLE_BYTES, path.stat().st_size // 2)
