"""REST's retrieval (He et al., 2023): what follows the text's longest suffix in a corpus."""

from forerun.drafting.base import DraftRequest, Guesses
from forerun.drafting.corpus import LONGEST_MATCH, open_corpus
from forerun.drafting.resources import Resources
from forerun.drafting.tables import TableSource, ending, ranked
from forerun.errors import check_integer
from forerun.tree import Branch

# The odds that the corpus lacks the next token, after a match of one token that occurs once.
# They fall with the length of the match and with its count.
_MISS_ODDS = 4


class Datastore(TableSource):
    name = "datastore"

    def __init__(self, resources: Resources, index: str | None = None, shortest: int = 2) -> None:
        self._shortest = check_integer("shortest", shortest, 1, LONGEST_MATCH)
        self._corpus = open_corpus(resources, index)

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        text = ending(request, branch, LONGEST_MATCH)
        best = Guesses()
        shortest = self._shortest
        longest = len(text)
        while shortest <= longest:  # bisection works, since if a suffix occurs then so does every shorter one
            size = (2 * shortest + longest) // 3  # most matches are short
            count, shares = self._corpus.followers(text[-size:])
            if shares:
                best = ranked(shares, 1 + _MISS_ODDS / (size * count**0.5))
                shortest = size + 1
            else:
                longest = size - 1
        return best
