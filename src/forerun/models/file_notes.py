"""Remembers, in the cache folder, what took long to find out about a file, until that file changes."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from forerun.errors import ForerunError
from forerun.files import atomic_writer, cache_folder, read_json_object

_SAMPLES = 16
_SAMPLE_BYTES = 4096
# The ticks of file systems' clocks, in seconds: FAT's is the longest, and those with fractions follow the kernel's.
_COARSE_TICK = 2.0
_FINE_TICK = 0.02


def remembered(fact: str, path: Path, descriptor: int, find_out: Callable[[], str]) -> str:
    """`descriptor` is the open file. Raises ForerunError if the file changes during `find_out`."""
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]
    note_path = cache_folder() / f"{fact}s" / f"{name}.json"
    signature = _signature(descriptor)
    with suppress(ForerunError):
        note = read_json_object(note_path)
        if note.get("signature") == signature and isinstance(note.get(fact), str):
            return str(note[fact])
    _wait_for_next_tick(os.fstat(descriptor).st_ctime_ns)
    found = find_out()
    if _signature(descriptor) != signature:
        raise ForerunError(f"{path} changed while it was being read: try again")
    with suppress(ForerunError), atomic_writer(note_path, durable=False) as file:
        file.write(json.dumps({"signature": signature, fact: found}).encode())
    return found


def _signature(descriptor: int) -> list[int | str]:
    """Changes whenever the file does. `cp -p` and archives restore the time of modification, but cannot set ctime.

    The samples are for file systems that keep no true ctime, such as FAT and mounted buckets.
    """
    state = os.fstat(descriptor)
    offsets = (state.st_size * index // _SAMPLES for index in range(_SAMPLES))
    samples = b"".join(os.pread(descriptor, _SAMPLE_BYTES, offset) for offset in offsets)
    return [state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino, hashlib.sha256(samples).hexdigest()]


def _wait_for_next_tick(changed_ns: int) -> None:
    """A second write within one tick leaves ctime as it is, so a file is read only once that tick is over."""
    tick = _FINE_TICK if changed_ns % 10**9 else _COARSE_TICK
    age = max(0.0, time.time() - changed_ns / 1e9)
    if age < tick:
        time.sleep(tick - age)
