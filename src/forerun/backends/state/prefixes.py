"""Computed pages, found by the tokens that lead to them."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from weakref import WeakValueDictionary

_TOKENS = attrgetter("tokens")


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


@dataclass(eq=False)
class Node:
    """One page. Only a full one has children."""

    tokens: list[int] = field(default_factory=list)
    page: int = -1
    parent: "Node | None" = None
    depth: int = 0  # in pages, this one included
    children: list["Node"] = field(default_factory=list)  # in the order of their tokens

    def closest(self, tokens: list[int]) -> tuple[int, "Node"]:
        """The child that starts most like `tokens`, and how many it shares."""
        place = bisect_left(self.children, tokens, key=_TOKENS)
        if place < len(self.children) and self.children[place].tokens == tokens:
            return len(tokens), self.children[place]
        neighbours = self.children[max(0, place - 1) : place + 1]
        matches = ((common_prefix(child.tokens, tokens), child) for child in neighbours)
        return max(matches, key=lambda match: match[0], default=(0, self))

    def lineage(self) -> Iterator["Node"]:
        """From this page back to the first."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class PrefixTree:
    """A tree for each owner, so that the time to a first token tells nobody what another has sent."""

    def __init__(self) -> None:
        self.by_page: OrderedDict[int, Node] = OrderedDict()  # the least recently used first
        self._roots: WeakValueDictionary[str, Node] = WeakValueDictionary()

    def root(self, owner: str) -> Node:
        return self._roots.setdefault(owner, Node())

    def add(self, parent: Node, tokens: list[int], page: int) -> Node:
        """Returns the node that holds these tokens, which has another page if they were there already."""
        shared, nearest = parent.closest(tokens)
        if shared == len(tokens):
            return nearest
        place = bisect_left(parent.children, tokens, key=_TOKENS)
        if place and (shorter := parent.children[place - 1]).tokens == tokens[: len(shorter.tokens)]:
            self._remove(shorter)
            place -= 1
        # Listed before it is linked: an interrupt in between leaves a page that is merely evicted later.
        node = self.by_page[page] = Node(tokens, page, parent, parent.depth + 1)
        parent.children.insert(place, node)
        return node

    def touch(self, node: Node) -> None:
        """Earlier pages count as the more recent, so that a text is evicted from its end."""
        for each in node.lineage():
            self.by_page.move_to_end(each.page)

    def evict(self, in_use: Container[int]) -> int | None:
        """Gives up the page that was used longest ago, if any can go."""
        for page, node in self.by_page.items():
            if page not in in_use and not node.children:
                self._remove(node)
                return page
        return None

    def _remove(self, node: Node) -> None:
        assert node.parent
        if node in node.parent.children:
            node.parent.children.remove(node)
        del self.by_page[node.page]
