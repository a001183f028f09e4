"""Has a cluster give the answers."""

import secrets
import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from forerun.cluster.mapping import map_tasks, pieces
from forerun.cluster.shares import Cluster
from forerun.training.answers import Answer, Answerer, Deadline, open_models

# A task's passes thin out as its last answers finish, and all its hidden states come back at once.
_TASK_ANSWERS = 96
_TASKS_AT_ONCE = 512


def answer_on(
    cluster: Cluster, answerer: Answerer, numbers: Iterable[int], seconds: float
) -> Generator[Answer, None, None]:
    """For about this long, by the workers' own clocks."""
    numbers = iter(numbers)
    late_workers: set[str] = set()
    tried_in_vain = 0  # in a row
    most_in_vain = 2 * len(answerer.prompts.learned_from) + _TASK_ANSWERS  # by then no prompt gives an answer
    start = partial(_Worker, cluster.options, answerer, time.time() + seconds)
    while not late_workers and (due := list(islice(numbers, _TASK_ANSWERS * _TASKS_AT_ONCE))):
        with closing(map_tasks(cluster, start, pieces(due, cluster, _TASK_ANSWERS))) as results:
            for answers, late_worker in results:
                yield from answers
                if late_worker:
                    late_workers.add(late_worker)
                tried_in_vain = 0 if answers or late_workers else tried_in_vain + _TASK_ANSWERS
                if len(late_workers) == cluster.replicas or tried_in_vain > most_in_vain:
                    return


class _Worker:
    def __init__(self, options: dict[str, Any], answerer: Answerer, until: float) -> None:
        self._answerer = answerer
        self._answers: list[Answer] = []
        self._name = secrets.token_hex(8)
        self._decoder = answerer.decoder(open_models(options), self._keep)
        self._deadline = Deadline(lambda: time.time() > until, 0)

    def __call__(self, numbers: Sequence[int]) -> tuple[list[Answer], str | None]:
        """Once its time is up, it gives its name too."""
        self._answers = []
        self._answerer.answer(self._decoder, self._deadline.watch(numbers), self._deadline.has_come)
        return self._answers, self._name if self._deadline.has_come() else None

    def _keep(self, answer: Answer) -> None:
        self._answers.append(answer)
        self._deadline.answers += 1
