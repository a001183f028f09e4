"""Keeps the loop full of rows until all are answered."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from forerun.api.call import Call
from forerun.api.dialect import Writer
from forerun.api.request import Json
from forerun.batch.calls import RowTranslator, answered, failed
from forerun.batch.grouping import by_prefix
from forerun.engine.scheduler import MOST_RUNNING
from forerun.errors import ForerunError
from forerun.prompts.rows import Row

# Rows are prepared and grouped a window at a time, which bounds the memory that their tokens and grammars take.
_WINDOW_REQUESTS = 1024
_WINDOW_TOKENS = 2**19  # about 20 MB, as Python's lists


class _Prepared(NamedTuple):
    position: int
    row: Row
    call: Call
    writer: Writer

    @property
    def finished(self) -> bool:
        return all(request.finished for request in self.call.requests)

    def result(self) -> Json:
        try:
            return answered(self.row, self.call, self.writer)
        except ForerunError as error:
            return failed(self.row, error)


def answer_rows(translator: RowTranslator, rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[int, Json]]:
    """Takes rows with their positions. Yields each position with its result, as it finishes."""
    loop = translator.service.decoder.loop
    running: list[_Prepared] = []

    def step_until(most_requests: int) -> Iterator[tuple[int, Json]]:
        while sum(len(entry.call.requests) for entry in running) > most_requests:
            loop.step()
            for entry in [entry for entry in running if entry.finished]:
                running.remove(entry)
                yield entry.position, entry.result()

    def run_window(window: dict[int, _Prepared]) -> Iterator[tuple[int, Json]]:
        """Empties the window as it goes, so that a finished row's memory is freed."""
        order = by_prefix([entry.call.requests[0].tokens for entry in window.values()], loop.backend.page_slots)
        for place in order:
            entry = window.pop(place)
            running.append(entry)
            loop.add(*entry.call.requests)
            yield from step_until(MOST_RUNNING - 1)

    window: dict[int, _Prepared] = {}
    requests = tokens = 0
    for position, row in rows:
        try:
            call, writer = translator.call(row)
        except ForerunError as error:
            yield position, failed(row, error)
            continue
        window[len(window)] = _Prepared(position, row, call, writer)
        requests += len(call.requests)
        tokens += sum(len(request.tokens) for request in call.requests)
        if requests >= _WINDOW_REQUESTS or tokens >= _WINDOW_TOKENS:
            yield from run_window(window)
            requests = tokens = 0
    yield from run_window(window)
    yield from step_until(0)
