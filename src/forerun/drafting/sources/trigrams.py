"""ADED's adaptive trigrams (Liu et al., 2024): a corpus's counts, moved towards what the target says."""

from forerun.drafting.base import DraftRequest, Guesses, Step
from forerun.drafting.corpus import Corpus, open_corpus
from forerun.drafting.owners import PerOwner
from forerun.drafting.resources import Resources
from forerun.drafting.sources.ngram_table import Entry, NgramTable, ngram_tables
from forerun.drafting.tables import TableSource, ending, ranked
from forerun.errors import UnavailableError
from forerun.stored import Arrays
from forerun.tree import Branch

_WIDTH = 12  # next tokens kept for each pair, which bounds the size of an entry
_CORPUS_WEIGHT = 2  # the corpus counts as this many sightings
_CAP = 16  # an entry's total weight stops growing here, so that the table keeps adapting


class Trigrams(TableSource):
    """Without an index it starts empty."""

    name = "trigrams"
    tables: PerOwner[NgramTable]

    def __init__(self, resources: Resources, index: str | None = None, capacity: int = 2**16) -> None:
        self.tables = ngram_tables(capacity, _WIDTH, resources.model.vocab_size)
        self._counted: dict[DraftRequest, int] = {}
        try:
            self._corpus: Corpus | None = open_corpus(resources, index)
        except UnavailableError:
            self._corpus = None

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        self._catch_up(request)
        weights = self._entry(self.tables[request.owner], ending(request, branch, 2)).weights
        return ranked(weights, 1 + sum(weights.values()))

    def observe(self, step: Step) -> None:
        for outcome in step.outcomes:
            if outcome.subject in self._counted:
                self._catch_up(outcome.subject)

    def finish(self, request: DraftRequest) -> None:
        self._counted.pop(request, None)

    def learned(self) -> Arrays:
        return self.tables[""].as_arrays()

    def restore(self, arrays: Arrays) -> None:
        self.tables[""].load(arrays)

    def _entry(self, table: NgramTable, pair: Branch) -> Entry:
        entry = table.get(pair)
        if entry is not None:
            return entry
        shares = self._corpus.followers(pair)[1] if self._corpus else {}
        return Entry(0, {token: _CORPUS_WEIGHT * share for token, share in shares.items()})

    def _catch_up(self, request: DraftRequest) -> None:
        """Counts the trigrams that the request has gained."""
        tokens = request.tokens
        table = self.tables[request.owner]
        for position in range(self._counted.get(request, 2), len(tokens)):
            pair = (tokens[position - 2], tokens[position - 1])
            token = tokens[position]
            seen, before = self._entry(table, pair)
            fading = min(1, _CAP / (1 + sum(before.values())))
            weights = {other: fading * weight for other, weight in before.items()}
            weights[token] = weights.get(token, 0) + 1
            table.put(pair, seen + 1, weights)
        self._counted[request] = max(2, len(tokens))
