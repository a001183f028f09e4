"""Hashed n-gram embeddings. Their table can be larger than the rest of the model, so it stays on disk."""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from forerun.backends.base import Rows
from forerun.errors import ForerunError
from forerun.files import read_errors
from forerun.models.tensors import Checkpoint, Tensor
from forerun.nn.ops import NgramHash, NgramTable
from forerun.tree import Floats

Integers = NDArray[np.int64]

_HASH_TENSORS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")  # in NgramHash's order


class NgramReader:
    """Gives each row of a pass the embeddings of the n-grams that end with it."""

    def __init__(self, table: NgramTable, checkpoint: Checkpoint) -> None:
        """Raises ForerunError unless the checkpoint has the whole table."""
        self._table = table
        self.tensor_names = _shard_names(table, checkpoint)
        shards = [_shard(checkpoint, name, table.width // table.heads) for name in self.tensor_names]
        if len({shard.dtype for shard in shards}) > 1:
            raise checkpoint.mismatch(f"the shards of {table.name} differ in type")
        hashing = table.hash
        if hashing is None:
            names = [f"{table.name}.{name}" for name in _HASH_TENSORS]
            self.tensor_names += names
            hashing = NgramHash(*(_read_integers(checkpoint, name) for name in names))
        if not _fits(hashing, table, sum(shard.shape[0] for shard in shards)):
            raise checkpoint.mismatch(f"the hash of {table.name} does not fit its table")
        self._multipliers, self._sizes, self._offsets = (np.array(numbers, np.int64) for numbers in hashing)
        self._file_rows = _FileRows(shards)

    def embed(self, work: Sequence[Rows]) -> Floats:
        """Flattened, as a graph takes an input."""
        tokens = np.concatenate([self._last_tokens(item) for item in work])
        hashes = np.bitwise_xor.accumulate(tokens * self._multipliers, axis=1)[:, 1:]  # of 2 tokens, of 3, and so on
        rows = hashes.repeat(self._table.heads_per_ngram, axis=1) % self._sizes + self._offsets
        return self._file_rows.read(rows.ravel())

    def _last_tokens(self, item: Rows) -> Integers:
        """For each new node, its own token and then its ancestors'. The end token stands for all before it."""
        cache, longest, end = item.cache, self._table.longest, self._table.end_token
        committed = [*[end] * longest, *cache.tokens[-longest:]]
        tokens = np.array([*committed, *cache.pending_tokens, *item.tokens], np.int64)
        parents = np.array([*range(-len(committed) - 1, -1), *cache.pending_parents, *item.parents]) + len(committed)
        nodes = np.arange(len(tokens) - len(item.tokens), len(tokens))
        columns = [tokens[nodes]]
        has_ended = np.zeros(len(nodes), bool)
        for _ in range(longest - 1):
            nodes = parents[nodes]
            has_ended |= tokens[nodes] == end
            columns.append(np.where(has_ended, end, tokens[nodes]))
        return np.stack(columns, axis=1)


def split_off_ngrams(tables: Sequence[NgramTable], checkpoint: Checkpoint) -> tuple[list[NgramReader], Checkpoint]:
    """A reader for each table, and the checkpoint's other tensors."""
    readers = [NgramReader(table, checkpoint) for table in tables]
    taken = {name for reader in readers for name in reader.tensor_names}
    others = {name: tensor for name, tensor in checkpoint.tensors.items() if name not in taken}
    return readers, replace(checkpoint, tensors=others)


class _FileRows:
    """Scattered rows of matrices that follow one another. Unlike a memory map, it survives a file that is cut short."""

    def __init__(self, shards: Sequence[Tensor]) -> None:
        self._shards = shards
        self._first_rows = np.cumsum([0, *(shard.shape[0] for shard in shards[:-1])])
        self._first_bytes = np.array([shard.offset for shard in shards])
        opened = {path: self._open(path) for path in {shard.path for shard in shards}}
        self._descriptors = np.array([opened[shard.path] for shard in shards])
        self.read(np.zeros(1, np.int64))  # which refuses a type that cannot be read

    def read(self, rows: Integers) -> Floats:
        first = self._shards[0]
        size = first.row_bytes
        shards = np.searchsorted(self._first_rows, rows, side="right") - 1
        offsets = self._first_bytes[shards] + (rows - self._first_rows[shards]) * size
        places = list(zip(self._descriptors[shards].tolist(), offsets.tolist(), strict=True))
        with read_errors(first.path):
            if hasattr(os, "posix_fadvise"):
                for descriptor, offset in places:  # so that the disk works on all of them at once
                    os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
            data = bytearray().join(os.pread(descriptor, size, offset) for descriptor, offset in places)
        if len(data) != len(rows) * size:
            raise ForerunError(f"the n-gram table that starts in {first.path} was cut short: load the model again")
        return _Gathered(first.path, 0, first.dtype, (len(rows), first.shape[1]), len(data), data=data).read_floats()

    def _open(self, path: Path) -> int:
        with read_errors(path):
            descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor


@dataclass(frozen=True, kw_only=True)
class _Gathered(Tensor):
    """Rows that have been read already."""

    data: bytearray

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        return np.frombuffer(self.data, np.uint8).reshape(self.shape[0], -1)[first : first + count].ravel()


def _shard_names(table: NgramTable, checkpoint: Checkpoint) -> list[str]:
    """A table that is not cut into shards has one tensor."""
    numbered = (f"{table.name}.ngram_embedding.shard_{number}.weight" for number in count())
    return list(takewhile(checkpoint.tensors.__contains__, numbered)) or [f"{table.name}.ngram_embedding.weight"]


def _shard(checkpoint: Checkpoint, name: str, width: int) -> Tensor:
    """It may have any number of rows."""
    shape = checkpoint.tensors[name].shape if name in checkpoint.tensors else ()
    return checkpoint.tensor(name, shape[0] if shape else 1, width)


def _read_integers(checkpoint: Checkpoint, name: str) -> tuple[int, ...]:
    tensor = checkpoint.tensors.get(name)
    if tensor is None or tensor.dtype != "i64" or len(tensor.shape) != 1 or not 0 < tensor.shape[0] <= 1024:
        raise checkpoint.mismatch(f"{name} is missing, or not a short list of 64-bit integers")
    return tuple(tensor.read_rows(0, tensor.shape[0]).view("<i8").tolist())


def _fits(hashing: NgramHash, table: NgramTable, rows: int) -> bool:
    if tuple(map(len, hashing)) != (table.longest, table.heads, table.heads):
        return False
    return all(0 <= first < first + size <= rows for size, first in zip(hashing.sizes, hashing.offsets, strict=True))
