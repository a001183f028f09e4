"""Keeps the loop full of rows until all are answered."""

from collections.abc import Iterator, Mapping

from forerun.api.call import Call, Json
from forerun.batch.calls import Asker, answered, failed
from forerun.batch.grouping import by_prefix
from forerun.engine.scheduler import MOST_RUNNING
from forerun.errors import ForerunError
from forerun.prompts.rows import Row

# Rows are grouped this many at a time, which bounds the memory that their tokens and grammars take.
_WINDOW = 1024


def answer_rows(asker: Asker, rows: Mapping[int, Row]) -> Iterator[tuple[int, Json]]:
    """Yields each row's index and result as it finishes."""
    loop, running, wanted = asker.service.decoder.loop, dict[int, Call](), list(rows)

    def step_until(most: int) -> Iterator[tuple[int, Json]]:
        while len(running) > most:
            loop.step()
            for index in [index for index, call in running.items() if all(r.finished for r in call.requests)]:
                try:
                    result = answered(rows[index], running.pop(index))
                except ForerunError as error:
                    result = failed(rows[index], error)
                yield index, result

    for start in range(0, len(wanted), _WINDOW):
        calls = {}
        for index in wanted[start : start + _WINDOW]:
            try:
                calls[index] = asker.call(rows[index], index)
            except ForerunError as error:
                yield index, failed(rows[index], error)
        indexes = list(calls)
        for place in by_prefix([call.requests[0].tokens for call in calls.values()], loop.backend.page_slots):
            running[indexes[place]] = call = calls.pop(indexes[place])
            for request in call.requests:
                loop.add(request)
            yield from step_until(MOST_RUNNING - 1)
    yield from step_until(0)
