"""Moves mapped weights to huge pages, where Linux gives those to a process's own memory but not to files.

Many file systems have none. Small pages slow decoding by about 5%.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from forerun import _core

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_MAPPINGS = Path("/proc/self/smaps")
_PROBED_BYTES = 2**25
_SMALL_PAGE = 4096


def move_to_huge_pages(arena: _core.Arena, ranges: Sequence[range]) -> None:
    """Passes may run meanwhile. `ranges` are the bytes that every pass reads, so nothing else is read from disk."""
    with suppress(OSError):  # not Linux
        if ranges and "[never]" not in _SETTING.read_text() and not _has_huge_pages(arena, max(ranges, key=len)):
            for part in ranges:
                arena.copy_to_huge_pages(part.start, len(part))


def _has_huge_pages(arena: _core.Arena, part: range) -> bool:
    data = arena.bytes()
    probed = data[part.start : part.stop][:_PROBED_BYTES]
    probed[::_SMALL_PAGE].sum()  # only pages that have been touched are listed
    address = probed[len(probed) // 2 :].ctypes.data
    listing = _MAPPINGS.read_text(errors="replace")
    for start, end, fields in re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*\n((?:[A-Z].*\n)+)", listing, re.MULTILINE):
        if int(start, 16) <= address < int(end, 16):
            sizes = {name: int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", fields)}
            return 2 * sizes.get("FilePmdMapped", 0) > sizes["Rss"]
    return False
