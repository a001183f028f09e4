"""STAND's memory (Song et al., 2025): the mean of the target's distributions after each n-gram."""

from forerun import _core
from forerun.drafting.base import DraftRequest, Guesses, Step
from forerun.drafting.owners import PerOwner
from forerun.drafting.resources import Resources
from forerun.drafting.sources.ngram_table import Entry, NgramTable, ngram_tables
from forerun.drafting.tables import TableSource, ending, ranked
from forerun.errors import check_integer
from forerun.stored import Arrays
from forerun.tree import Branch

_WIDTH = 10  # the paper keeps this many tokens for each n-gram


class NgramLogits(TableSource):
    """With `rejected`, it learns from every node that the target verified."""

    name = "ngram-logits"
    tables: PerOwner[NgramTable]

    def __init__(self, resources: Resources, longest: int = 4, rejected: bool = False, capacity: int = 2**16) -> None:
        self._longest = check_integer("longest", longest, 1, 16)
        self._rejected = rejected
        self.tables = ngram_tables(capacity, _WIDTH, resources.model.vocab_size)

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        text = ending(request, branch, self._longest)
        table = self.tables[request.owner]
        for size in range(len(text), 0, -1):
            if entry := table.get(text[-size:]):
                return ranked(entry.weights, 1 + 1 / size)  # a short context is a poor guide
        return Guesses()

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            table = self.tables[outcome.subject.owner]
            nodes = range(len(outcome.tree)) if self._rejected else outcome.visited
            for node in nodes:
                tokens, probs = _core.likeliest(outcome.logits[node], _WIDTH)
                if not tokens:
                    continue
                text = outcome.ending(node, self._longest)
                for start in range(len(text)):
                    _add_to_mean(table, text[start:], tokens, probs)

    def learned(self) -> Arrays:
        return self.tables[""].as_arrays()

    def restore(self, arrays: Arrays) -> None:
        self.tables[""].load(arrays)


def _add_to_mean(table: NgramTable, ngram: Branch, tokens: list[int], probs: list[float]) -> None:
    seen, old_mean = table.get(ngram) or Entry(0, {})
    mean = {token: weight * seen / (seen + 1) for token, weight in old_mean.items()}
    for token, probability in zip(tokens, probs, strict=True):
        mean[token] = mean.get(token, 0) + probability / (seen + 1)
    table.put(ngram, seen + 1, mean)
