"""Token Recycling (Luo et al., 2024): the target's likeliest tokens the last time that it saw this one."""

import numpy as np

from forerun import _core
from forerun.drafting.base import Guesses, Step, Subject
from forerun.drafting.owners import PerOwner
from forerun.drafting.resources import Resources
from forerun.drafting.tables import TableSource
from forerun.errors import check_integer
from forerun.stored import Arrays
from forerun.tree import Branch

# A law from another context holds about this much of the next token's probability.
_TRUST = 0.5


class Recycling(TableSource):
    name = "recycling"

    def __init__(self, resources: Resources, width: int = 8) -> None:
        shape = resources.model.vocab_size, check_integer("width", width, 1, 64)
        self._width = width
        self._tables = PerOwner(lambda: (np.zeros(shape, np.int32), np.zeros(shape, np.float32)))

    def look_up(self, subject: Subject, branch: Branch) -> Guesses:
        (all_tokens, all_chances), last = self._tables[subject.owner], branch[-1] if branch else subject.tokens[-1]
        chances = [_TRUST * chance for chance in all_chances[last].tolist() if chance > 0]
        return Guesses(all_tokens[last, : len(chances)].tolist(), chances)

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            all_tokens, all_chances = self._tables[outcome.subject.owner]
            # Rejected nodes count too. Where a token occurs twice, an accepted node wins.
            latest = {outcome.tree.tokens[node]: node for node in (*range(len(outcome.tree)), *outcome.visited)}
            for token, node in latest.items():
                tokens, chances = _core.likeliest(outcome.logits[node], self._width)
                if tokens:
                    padding = [0] * (self._width - len(tokens))
                    all_tokens[token], all_chances[token] = tokens + padding, chances + padding

    def learned(self) -> Arrays:
        return dict(zip(("tokens", "chances"), self._tables[""], strict=True))

    def restore(self, arrays: Arrays) -> None:
        all_tokens, all_chances = self._tables[""]
        rows, width = map(min, all_tokens.shape, arrays["tokens"].shape)
        all_tokens[:rows, :width] = arrays["tokens"][:rows, :width].clip(0, len(all_tokens) - 1)
        all_chances[:rows, :width] = np.nan_to_num(arrays["chances"][:rows, :width]).clip(0, 1)
