"""Runs tasks on Ray Data, which restarts a worker that dies and gives its task out again."""

import logging
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

import ray
import ray.data
from ray import cloudpickle

from forerun.cluster.connection import users_error
from forerun.cluster.notices import Outbox
from forerun.cluster.shares import Cluster
from forerun.errors import ForerunError

Task = TypeVar("Task")
Result = TypeVar("Result")


def pieces(items: Sequence[Task], cluster: Cluster, most: int) -> list[Sequence[Task]]:
    """Large enough to fill a worker's passes, but at least two for each worker."""
    size = max(1, min(most, math.ceil(len(items) / (2 * cluster.replicas))))
    return [items[start : start + size] for start in range(0, len(items), size)]


def map_tasks(
    cluster: Cluster, start: Callable[[], Callable[[Task], Result]], tasks: Sequence[Task]
) -> Generator[Result, None, None]:
    """Each worker calls `start` once, and what that returns does its tasks. Results come as they finish."""
    if not tasks:
        return
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    # As bytes, since Arrow would turn users' fields into columns of one type.
    rows = ray.data.from_items([{"data": cloudpickle.dumps(task)} for task in tasks], override_num_blocks=len(tasks))
    pool = ray.data.ActorPoolStrategy(size=min(cluster.replicas, len(tasks)), max_tasks_in_flight_per_actor=1)
    results = rows.map(_Worker, fn_constructor_args=[start], compute=pool, **cluster.resources)
    try:
        for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
            for result, notices in map(cloudpickle.loads, batch["data"]):
                cluster.inbox.show(notices)
                if isinstance(result, ForerunError):
                    raise result
                yield result
    except (ray.exceptions.RayError, ray.data.exceptions.SystemException) as error:
        raise users_error(error) from None


class _Worker:
    """A user's mistake comes back as a result, or Ray would print a traceback and try again."""

    def __init__(self, start: Callable[[], Callable[[Any], Any]]) -> None:
        self._outbox = Outbox()
        self._work = _attempt(start)

    def __call__(self, row: dict[str, bytes]) -> dict[str, bytes]:
        failed = isinstance(self._work, ForerunError)
        result = self._work if failed else _attempt(self._work, cloudpickle.loads(row["data"]))
        return {"data": cloudpickle.dumps((result, self._outbox.take()))}


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ForerunError as error:
        return error
