"""What drafters have learned, in a file that the user has asked for."""

import logging
import os
import secrets
import zlib
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from forerun.drafting.base import Source
from forerun.engine.decoder import Decoder
from forerun.errors import ForerunError
from forerun.stored import Arrays, StoredFormat

LEARNED = StoredFormat("learned", 1)

log = logging.getLogger("forerun")


class Learned:
    """Arrays are named SOURCE/ARRAY. Those of sources that this recipe lacks are kept as they are."""

    def __init__(self, path: str | os.PathLike[str], decoder: Decoder) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ForerunError(f"learned must be a path, not {path!r:.60}")
        self._path = Path(path)
        self._decoder = decoder
        self._model = decoder.models.model
        self._sources = [part for part in decoder.loop.drafter.walk() if isinstance(part, Source)]
        arrays = self._read()
        self._absorbed: dict[str, int] = {}  # checksums of the stored arrays that the sources hold in full
        for source in self._sources:
            prefix = f"{source.name}/"
            stored = {name.partition("/")[2]: array for name, array in arrays.items() if name.startswith(prefix)}
            if stored:
                self._restore(source, stored)

    def save(self) -> None:
        """Writes between two steps. If that would lose something that the file holds, it writes one beside it."""
        self._decoder.between_steps(self._write)

    def _restore(self, source: Source, stored: Arrays) -> None:
        try:
            source.restore(stored)
        except (KeyError, ValueError, TypeError, IndexError):
            raise LEARNED.damaged(self._path) from None
        for name, array in source.learned().items():
            if name in stored and array.size >= stored[name].size:
                self._absorbed[f"{source.name}/{name}"] = _checksum(stored[name])

    def _read(self) -> Arrays:
        if not os.path.lexists(self._path):
            return {}
        about, arrays = LEARNED.read(self._path)
        if about.get("tokenizer") != self._model.tokenizer.digest:
            raise ForerunError(
                f"{self._path} was learned with the tokenizer of {about.get('model')}: name another file"
            )
        return arrays

    def _write(self) -> None:
        fresh = {f"{source.name}/{name}": array for source in self._sources for name, array in source.learned().items()}
        if not fresh:
            log.warning("%s is not written: the recipe %s has learned nothing", self._path, self._decoder.name)
            return
        about = {"model": self._model.name, "tokenizer": self._model.tokenizer.digest}
        stored = self._read()
        if any(_checksum(stored[name]) != self._absorbed.get(name) for name in fresh.keys() & stored.keys()):
            beside = self._path.with_name(f"{self._path.name}.{secrets.token_hex(3)}")
            log.warning("%s holds what this engine does not, so it is kept, and %s is written", self._path, beside)
            self._path = beside
        LEARNED.write(self._path, about, stored | fresh)
        self._absorbed = {name: _checksum(array) for name, array in fresh.items()}


def _checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(array.tobytes())
