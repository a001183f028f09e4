"""A tree that grows on a KV cache, branch by branch, for as long as the text stays the same."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from forerun.backends.base import PREFILL_ROWS, Backend, Cache, Rows, chain_rows
from forerun.tree import Branch, Floats


@dataclass(eq=False)
class Branches:
    cache: Cache
    length: int = 0  # of the text that they hang from
    nodes: dict[Branch, int] = field(default_factory=dict)  # among the cache's pending ones
    logits: dict[Branch, Floats] = field(default_factory=dict)
    final_states: dict[Branch, Floats] = field(default_factory=dict)  # if they are wanted

    def missing(self, text: Sequence[int], wanted: Iterable[Branch]) -> tuple[Rows, dict[Branch, int]]:
        """The rows that would give logits at these branches and on the way to them, and the nodes that those become.

        Changes nothing. Call `record` after the pass.
        """
        first = len(self.cache.pending_tokens)
        tokens: list[int] = []
        parents: list[int] = []
        new: dict[Branch, int] = {}
        if () not in self.nodes:
            tokens = list(text[len(self.cache.tokens) :])
            parents = [-1, *range(first, first + len(tokens) - 1)]
            new[()] = first + len(tokens) - 1
        for branch in wanted:
            known = len(branch)
            while branch[:known] not in self.nodes and branch[:known] not in new:
                known -= 1
            for depth in range(known + 1, len(branch) + 1):
                prefix = branch[:depth]
                parent = prefix[:-1]
                parents.append(new[parent] if parent in new else self.nodes[parent])
                new[prefix] = first + len(tokens)
                tokens.append(prefix[-1])
        return Rows(self.cache, tokens, parents, len(new)), new

    def record(self, new: dict[Branch, int], logits: Floats) -> None:
        self.logits.update(zip(new, logits, strict=True))
        self.nodes.update(new)


def prefill(backend: Backend, cache: Cache, text: Sequence[int], leaving: int = 0) -> bool:
    """Commits more of the text, until at most `leaving` tokens are left. Returns whether there was room."""
    while len(text) - len(cache.tokens) > leaving:
        chunk = text[len(cache.tokens) : len(cache.tokens) + PREFILL_ROWS]
        if not backend.reserve(cache, len(chunk)):
            return False
        backend.forward([chain_rows(cache, chunk)])
        backend.commit(cache, chunk)
    return True
