"""Gives back the memory that a large body or reply took.

glibc keeps freed blocks of up to 32 MiB for reuse, so a server would stay as large as its worst moment. Telling it to
keep none would slow every pass, whose logits are such a block. On other C libraries, these functions do nothing.
"""

import ctypes

_M_ARENA_MAX = -8  # from malloc.h
_libc = ctypes.CDLL(None)
_is_glibc = hasattr(_libc, "gnu_get_libc_version")


def share_one_heap() -> None:
    """Call it before any thread starts. Otherwise each gets a heap of its own, which `trim_heap` cannot shrink."""
    if _is_glibc:
        _libc.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    if _is_glibc:
        _libc.malloc_trim(0)
