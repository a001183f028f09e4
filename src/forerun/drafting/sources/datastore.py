"""REST's retrieval (He et al., 2023): what follows the text's longest suffix in a corpus."""

from forerun.drafting.base import DraftRequest, Guesses
from forerun.drafting.corpus import LONGEST_MATCH, open_corpus
from forerun.drafting.resources import Resources
from forerun.drafting.tables import TableSource, ending, ranked
from forerun.errors import check_integer
from forerun.tree import Branch


class Datastore(TableSource):
    name = "datastore"

    def __init__(self, resources: Resources, index: str | None = None, shortest: int = 2) -> None:
        self._shortest = check_integer("shortest", shortest, 1, LONGEST_MATCH)
        self._corpus = open_corpus(resources, index)

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        text, best = ending(request, branch, LONGEST_MATCH), Guesses()
        shortest, longest = self._shortest, len(text)
        while shortest <= longest:  # if a suffix occurs, so does every shorter one
            size = (2 * shortest + longest) // 3  # most matches are short
            count, shares = self._corpus.followers(text[-size:])
            if shares:
                best, shortest = ranked(shares, 1 + 4 / (size * count**0.5)), size + 1
            else:
                longest = size - 1
        return best
