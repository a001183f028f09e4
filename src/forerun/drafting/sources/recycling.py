"""Token Recycling (Luo et al., 2024): the target's likeliest tokens the last time that it saw this one."""

import struct

import numpy as np

from forerun import _core
from forerun.drafting.base import DraftRequest, Guesses, Step
from forerun.drafting.owners import PerOwner
from forerun.drafting.resources import Resources
from forerun.drafting.tables import TableSource
from forerun.errors import check_integer
from forerun.stored import Arrays
from forerun.tree import Branch

# A distribution from another context holds about this much of the next token's probability.
_TRUST = 0.5
# Python takes this much for a row, beyond the row's own bytes.
_ROW_OVERHEAD = 160


class Recycling(TableSource):
    """A table has a row only for each token that it has seen, packed as the next tokens and then their chances."""

    name = "recycling"
    tables: PerOwner[dict[int, bytes]]

    def __init__(self, resources: Resources, width: int = 8) -> None:
        self._vocab_size = resources.model.vocab_size
        self._width = check_integer("width", width, 1, 64)
        self._row = struct.Struct(f"{width}i{width}f")
        row_bytes = self._row.size + _ROW_OVERHEAD
        self.tables = PerOwner(dict, lambda table: len(table) * row_bytes)

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        row = self.tables[request.owner].get(branch[-1] if branch else request.tokens[-1])
        if row is None:
            return Guesses()
        fields = self._row.unpack(row)
        chances = [_TRUST * chance for chance in fields[self._width :] if chance > 0]
        return Guesses(list(fields[: len(chances)]), chances)

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            table = self.tables[outcome.subject.owner]
            # Rejected nodes count too. Where a token occurs twice, an accepted node wins.
            latest = {outcome.tree.tokens[node]: node for node in (*range(len(outcome.tree)), *outcome.visited)}
            for token, node in latest.items():
                tokens, chances = _core.likeliest(outcome.logits[node], self._width)
                if tokens:
                    table[token] = self._pack(tokens, chances)

    def learned(self) -> Arrays:
        all_tokens = np.zeros((self._vocab_size, self._width), np.int32)
        all_chances = np.zeros(all_tokens.shape, np.float32)
        for token, row in self.tables[""].items():
            fields = self._row.unpack(row)
            all_tokens[token] = fields[: self._width]
            all_chances[token] = fields[self._width :]
        return {"tokens": all_tokens, "chances": all_chances}

    def restore(self, arrays: Arrays) -> None:
        all_tokens = arrays["tokens"][: self._vocab_size, : self._width].clip(0, self._vocab_size - 1)
        all_chances = np.nan_to_num(arrays["chances"][: self._vocab_size, : self._width]).clip(0, 1)
        if all_tokens.shape != all_chances.shape or all_tokens.dtype.kind != "i":
            raise ValueError("the tokens and the chances do not match")
        for token in np.flatnonzero(all_chances.any(axis=1)).tolist():
            self.tables[""][token] = self._pack(all_tokens[token].tolist(), all_chances[token].tolist())

    def _pack(self, tokens: list[int], chances: list[float]) -> bytes:
        padding = [0] * (self._width - len(tokens))
        return self._row.pack(*tokens, *padding, *chances, *padding)
