"""Quantised weights on disk. A file that is stale, damaged or of another version is made again."""

import hashlib
import logging
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.files import atomic_writer, cache_folder
from forerun.models.identity import files_identity

# Raise this when the panel layout or the quantiser changes.
VERSION = 4

log = logging.getLogger("forerun")


class WeightCache:
    """A file holds a digest of what it was made from, a checksum, and the bytes of some arrays."""

    def __init__(self, sources: Sequence[Path], weights: str, layout: object) -> None:
        self.folder = cache_folder() / "weights"
        # The name leaves out the content, so that a changed checkpoint replaces its old file.
        place = hashlib.sha256(repr([source.resolve() for source in sources]).encode()).hexdigest()[:24]
        self._path = self.folder / f"{place}.{weights}"
        self._digest = hashlib.sha256(repr((VERSION, files_identity(sources), layout)).encode()).digest()

    def load(self, *arrays: NDArray[np.uint8]) -> bool:
        """Fills the arrays from the file, or else leaves them zero and returns False."""
        try:
            with self._path.open("rb") as file:
                if file.read(len(self._digest)) != self._digest:
                    return False
                checksum = file.read(4)
                if all(file.readinto(array.data) == array.size for array in arrays) and checksum == _checksum(arrays):
                    return True
        except OSError:
            pass
        for array in arrays:
            array.fill(0)  # packing leaves the padding as it finds it
        return False

    def store(self, *arrays: NDArray[np.uint8]) -> None:
        try:
            with atomic_writer(self._path) as file:
                file.write(self._digest + _checksum(arrays))
                for array in arrays:
                    file.write(array.data)
        except ForerunError as error:
            log.warning("The quantised weights are not kept (%s). Set FORERUN_CACHE to a folder with room", str(error))


def _checksum(arrays: Sequence[NDArray[np.uint8]]) -> bytes:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return checksum.to_bytes(4, "little")
