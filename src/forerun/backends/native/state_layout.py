"""Where each recurrent layer's state lies in a sequence's fixed pages, and its inputs in a log row."""

import math
from collections.abc import Sequence

from forerun import _core
from forerun.backends.state.recurrent import PROMPT_TAIL
from forerun.nn.ops import ConvSlot, RecurrentSlot, ScanSlot

FLOAT_SIZE = 4
_LOG_ROWS = 2 * PROMPT_TAIL  # a sequence's committed log, and that of the pass in progress, without its draft


class StateLayout:
    """Blocks follow one another, except that none crosses a page."""

    def __init__(self, slots: Sequence[RecurrentSlot], page_bytes: int) -> None:
        self._page_floats = page_bytes // FLOAT_SIZE
        self._places: dict[RecurrentSlot, tuple[list[int], int]] = {}
        self._end = 0
        self.log_width = 0
        for slot in slots:
            count, floats = _blocks_of(slot)
            self._places[slot] = [self._next_block(floats) for _ in range(count)], self.log_width
            self.log_width += _log_floats_of(slot)
        self.buffer_pages = math.ceil(self._end / self._page_floats)

    @property
    def fixed_pages(self) -> int:
        """Two buffers, and pages that stay empty to account for the log."""
        return 2 * self.buffer_pages + math.ceil(_LOG_ROWS * self.log_width / self._page_floats)

    @property
    def state_bytes(self) -> int:
        return self._end * FLOAT_SIZE

    def slot(self, slot: RecurrentSlot) -> _core.StateSlot:
        return _core.StateSlot(*self._places[slot])

    def _next_block(self, floats: int) -> int:
        room = -self._end % self._page_floats
        first = self._end if floats <= room else self._end + room
        self._end = first + floats
        return first


def largest_block_bytes(slots: Sequence[RecurrentSlot]) -> int:
    return max((_blocks_of(slot)[1] for slot in slots), default=0) * FLOAT_SIZE


def _blocks_of(slot: RecurrentSlot) -> tuple[int, int]:
    """How many there are, and the floats in each, as in csrc/ops/recurrent.h."""
    if isinstance(slot, ConvSlot):
        return (slot.taps - 1) * slot.dilation, slot.channels
    assert isinstance(slot, ScanSlot)
    return slot.heads * math.ceil(slot.value_dim / _core.PANEL), slot.key_dim * _core.PANEL


def _log_floats_of(slot: RecurrentSlot) -> int:
    if isinstance(slot, ConvSlot):
        return slot.channels
    assert isinstance(slot, ScanSlot)
    return slot.key_heads * slot.key_dim + slot.heads * (slot.value_dim + 2)
