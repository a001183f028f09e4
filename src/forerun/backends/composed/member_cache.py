"""One member's KV cache for one sequence of a composed target."""

from collections.abc import Sequence

from forerun.backends.base import PREFILL_ROWS, Backend
from forerun.backends.branches import Branches, prefill


class MemberCache:
    """Its cache may fall behind, run ahead or be given up: it is put right when it is next wanted."""

    def __init__(self, backend: Backend, owner: str) -> None:
        self.backend = backend
        self._owner = owner
        self.branches: Branches | None = None

    def move_to(self, text: list[int]) -> Branches | None:
        """Commits or prefills until a tree can hang from `text`, and returns that tree. None if there is no room.

        The texts of successive calls must be prefixes of one another.
        """
        backend = self.backend
        old = self.branches
        if old and old.length == len(text):
            return old
        if old is None or max(old.length, len(old.cache.tokens)) >= len(text):
            self.close()
            old = self.branches = Branches(backend.open(text[:-1], self._owner))
        cache = old.cache
        self.branches = Branches(cache)  # so that an interrupt below leaves no stale nodes
        logits = old.logits.get(tuple(text[old.length :]))  # if the last token was computed as a draft token
        end = len(text) - 1 if logits is None else len(text)
        backend.commit(cache, text[len(cache.tokens) : end])
        if logits is not None and len(cache.tokens) == len(text):
            self.branches = Branches(cache, len(text), nodes={(): -1}, logits={(): logits})
        elif prefill(backend, cache, text[:-1], PREFILL_ROWS):
            self.branches = Branches(cache, len(text))
        else:
            return None
        return self.branches

    def close(self, text: Sequence[int] = ()) -> None:
        """Gives up the KV cache. What it has computed of `text` goes to the prefix cache."""
        branches = self.branches
        self.branches = None
        if branches:
            self.backend.commit(branches.cache, text[len(branches.cache.tokens) :])
            self.backend.close(branches.cache)
