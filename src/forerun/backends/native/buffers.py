"""Decides which buffer holds each node's result, so that a pass touches little memory."""

from collections import defaultdict
from collections.abc import Sequence

from forerun.backends.native.tracer import Node, Value

# These can write their result over an input.
_IN_PLACE = ("add", "times", "scale", "shift", "apply", "clamp", "add_bias", "rms_norm", "silu", "gelu", "glu", "rope")
HIDDEN_BUFFER = 0
"""Holds the hidden state between stages, where a pass can read it or start from it."""


class BufferPlan:
    """A result goes over an input that nothing reads later, or else into a buffer whose contents are all dead."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.widths: list[int] = []
        self._places: dict[Node, tuple[int, int]] = {}  # a buffer, and the first column
        self._lifetimes: list[tuple[int, range]] = []  # a buffer, and the nodes after which it holds a live result
        self._busy_until: dict[int, int] = {}  # the last node that uses each buffer's contents
        self._reads: defaultdict[Node, list[tuple[int, Value]]] = defaultdict(list)
        self._has_stages = False
        for index, node in enumerate(nodes):
            if node.op == "end_stage" and not self._has_stages:
                self._has_stages = True
                self.widths.append(node.width)
                self._busy_until[HIDDEN_BUFFER] = -1
            for value in node.inputs:
                self._reads[value.node].append((index, value))
        for index, node in enumerate(nodes):
            if node.width:
                self._assign(node, index)

    def place(self, value: Value) -> tuple[int, int]:
        """Its buffer, and its first column there."""
        buffer, first = self._places[value.node]
        return buffer, first + value.first

    def result_place(self, node: Node) -> tuple[int, int]:
        return self._places[node]

    def live_after(self, index: int) -> list[int]:
        """The buffers with a result that is read after this node."""
        return sorted({buffer for buffer, lifetime in self._lifetimes if index in lifetime})

    def _assign(self, node: Node, index: int) -> None:
        if node.op == "end_stage":
            place = HIDDEN_BUFFER, 0
        elif spent := self._spent_input(node, index):
            place = self.place(spent)
        else:
            place = self._free_buffer(node, index), 0
        buffer = place[0]
        last_read = max((reader for reader, _ in self._reads[node]), default=index)
        self._places[node] = place
        self._lifetimes.append((buffer, range(index, last_read)))
        self._busy_until[buffer] = max(self._busy_until.get(buffer, 0), last_read)

    def _spent_input(self, node: Node, index: int) -> Value | None:
        """An input that this node may overwrite."""
        if node.op not in _IN_PLACE:
            return None
        for value in node.inputs:
            later_reads = (read for reader, read in self._reads[value.node] if reader > index)
            other_inputs = (other for other in node.inputs if other != value)
            if not any(map(value.overlaps, (*later_reads, *other_inputs))):
                return value
        return None

    def _free_buffer(self, node: Node, index: int) -> int:
        outlives_its_stage = self._has_stages and node.op in ("carry", "input")
        for buffer, width in enumerate(self.widths):
            would_be_overwritten = outlives_its_stage and buffer == HIDDEN_BUFFER
            if width == node.width and self._busy_until[buffer] < index and not would_be_overwritten:
                return buffer
        self.widths.append(node.width)
        return len(self.widths) - 1
