"""Answers rows on a cluster."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain

from forerun.api.call import Json
from forerun.batch.calls import Asker
from forerun.batch.runner import answer_rows
from forerun.cluster.mapping import map_tasks, pieces
from forerun.cluster.shares import Cluster
from forerun.prompts.rows import Row

# A task's passes thin out as its last rows finish, and a kill loses the tasks that are running.
_TASK_ROWS = 256

_Task = Sequence[tuple[int, Row]]


def answer_on(cluster: Cluster, open_asker: Callable[[], Asker], rows: Mapping[int, Row]) -> Iterator[tuple[int, Json]]:
    tasks = pieces(list(rows.items()), cluster, _TASK_ROWS)
    return chain.from_iterable(map_tasks(cluster, partial(_start, open_asker), tasks))


def check_on(cluster: Cluster, open_asker: Callable[[], Asker]) -> None:
    """Loads the model on one worker."""
    list(map_tasks(cluster, partial(_start, open_asker), [()]))


def _start(open_asker: Callable[[], Asker]) -> Callable[[_Task], list[tuple[int, Json]]]:
    asker = open_asker()
    return lambda task: list(answer_rows(asker, dict(task)))
