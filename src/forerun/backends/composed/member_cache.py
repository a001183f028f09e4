"""One member's reading of one text."""

from collections.abc import Sequence

from forerun.backends.base import PREFILL_ROWS, Backend
from forerun.backends.branches import Branches, prefill


class MemberCache:
    """Its cache may fall behind, run ahead or be given up: it is put right when it is next wanted."""

    def __init__(self, backend: Backend, owner: str) -> None:
        self.backend, self._owner = backend, owner
        self.branches: Branches | None = None

    def move_to(self, text: list[int]) -> Branches | None:
        """None if there is no room. Texts must be prefixes of one another."""
        backend, branches = self.backend, self.branches
        if branches and branches.length == len(text):
            return branches
        if branches is None or max(branches.length, len(branches.cache.tokens)) >= len(text):
            self.close()
            branches = self.branches = Branches(backend.open(text[:-1], self._owner))
        cache, self.branches = branches.cache, Branches(branches.cache)
        logits = branches.logits.get(tuple(text[branches.length :]))  # if its last token has been read as a guess
        backend.commit(cache, text[len(cache.tokens) : None if logits is not None else -1])
        if logits is not None and len(cache.tokens) == len(text):
            self.branches = Branches(cache, len(text), {(): -1}, {(): logits})
        elif prefill(backend, cache, text[:-1], PREFILL_ROWS):
            self.branches = Branches(cache, len(text))
        else:
            return None
        return self.branches

    def close(self, text: Sequence[int] = ()) -> None:
        """What it has computed of `text` is left for later requests."""
        branches, self.branches = self.branches, None
        if branches:
            self.backend.commit(branches.cache, text[len(branches.cache.tokens) :])
            self.backend.close(branches.cache)
