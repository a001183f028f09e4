"""Counts what JSON holds without parsing it, since Python's parser holds up every thread until it returns."""

import numpy as np

FIELD_MARKS = b"{[:"  # one for each field, object and array
VALUE_MARKS = b"{[,"  # one for each value


def outside_strings(data: bytes) -> bytes:
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    characters = np.frombuffer(unescaped, np.uint8)
    inside = np.logical_xor.accumulate(characters == ord('"'))
    return characters[~inside].tobytes()


def count_marks(data: bytes, marks: bytes) -> int:
    return sum(map(data.count, marks))
