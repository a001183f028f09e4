"""Keeps the loop full of rows until all are answered."""

from collections.abc import Iterable, Iterator

from forerun.api.call import Call, Json
from forerun.batch.calls import Asker, answered, failed
from forerun.batch.grouping import by_prefix
from forerun.engine.scheduler import MOST_RUNNING
from forerun.errors import ForerunError
from forerun.prompts.rows import Row

# Rows are prepared and grouped a window at a time, which bounds the memory that their tokens and grammars take.
_WINDOW_REQUESTS = 1024
_WINDOW_TOKENS = 2**19  # about 20 MB, as Python's lists

_Prepared = tuple[int, Row, Call]


def answer_rows(asker: Asker, rows: Iterable[tuple[int, Row]]) -> Iterator[tuple[int, Json]]:
    """Takes rows with their positions. Yields each position with its result, as it finishes."""
    loop = asker.service.decoder.loop
    running: list[_Prepared] = []

    def step_until(most_requests: int) -> Iterator[tuple[int, Json]]:
        while sum(len(call.requests) for _, _, call in running) > most_requests:
            loop.step()
            for entry in [entry for entry in running if all(request.finished for request in entry[2].requests)]:
                running.remove(entry)
                position, row, call = entry
                try:
                    result = answered(row, call)
                except ForerunError as error:
                    result = failed(row, error)
                yield position, result

    def run_window(window: dict[int, _Prepared]) -> Iterator[tuple[int, Json]]:
        order = by_prefix([call.requests[0].tokens for _, _, call in window.values()], loop.backend.page_slots)
        for place in order:
            running.append(window.pop(place))
            loop.add(*running[-1][2].requests)
            yield from step_until(MOST_RUNNING - 1)

    window: dict[int, _Prepared] = {}
    requests = tokens = 0
    for position, row in rows:
        try:
            call = asker.call(row)
        except ForerunError as error:
            yield position, failed(row, error)
            continue
        window[len(window)] = position, row, call
        requests += len(call.requests)
        tokens += sum(len(request.tokens) for request in call.requests)
        if requests >= _WINDOW_REQUESTS or tokens >= _WINDOW_TOKENS:
            yield from run_window(window)
            requests = tokens = 0
    yield from run_window(window)
    yield from step_until(0)
