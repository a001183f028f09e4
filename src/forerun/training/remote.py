"""Has a cluster give the answers."""

import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from forerun.cluster.connection import Cluster
from forerun.cluster.mapping import map_tasks, pieces
from forerun.training.answers import Answer, Answerer, Deadline, open_models

# A task's passes thin out as its last answers finish, and all its hidden states come back at once.
_TASK_ANSWERS = 96
_TASKS_AT_ONCE = 512


def answer_on(
    cluster: Cluster, answerer: Answerer, numbers: Iterable[int], seconds: float
) -> Generator[Answer, None, None]:
    """For about this long, by the workers' own clocks."""
    numbers, late = iter(numbers), 0
    start = partial(_Worker, cluster.options, answerer, time.time() + seconds)
    while due := list(islice(numbers, _TASK_ANSWERS * _TASKS_AT_ONCE)):
        with closing(map_tasks(cluster, start, pieces(due, cluster, _TASK_ANSWERS))) as results:
            for answers, is_late in results:
                yield from answers
                if (late := late + is_late) == cluster.replicas:
                    return
        if late:
            return


class _Worker:
    def __init__(self, options: dict[str, Any], answerer: Answerer, until: float) -> None:
        self._answerer, self._answers = answerer, list[Answer]()
        self._decoder = answerer.decoder(open_models(options), self._keep)
        self._deadline = Deadline(lambda: time.time() > until, 0)

    def __call__(self, numbers: Sequence[int]) -> tuple[list[Answer], bool]:
        self._answers = []
        self._answerer.answer(self._decoder, self._deadline.watch(numbers), self._deadline.has_come)
        return self._answers, self._deadline.has_come()

    def _keep(self, answer: Answer) -> None:
        self._answers.append(answer)
        self._deadline.answers += 1
