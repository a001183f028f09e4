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
    numbers, late, in_vain = iter(numbers), set[str](), 0
    start = partial(_Worker, cluster.options, answerer, time.time() + seconds)
    while not late and (due := list(islice(numbers, _TASK_ANSWERS * _TASKS_AT_ONCE))):
        with closing(map_tasks(cluster, start, pieces(due, cluster, _TASK_ANSWERS))) as results:
            for answers, late_worker in results:
                yield from answers
                late |= {late_worker} - {""}
                in_vain = 0 if answers or late else in_vain + _TASK_ANSWERS
                if len(late) == cluster.replicas or in_vain > 2 * len(answerer.prompts.learned_from) + _TASK_ANSWERS:
                    return


class _Worker:
    def __init__(self, options: dict[str, Any], answerer: Answerer, until: float) -> None:
        self._answerer, self._answers, self._name = answerer, list[Answer](), secrets.token_hex(8)
        self._decoder = answerer.decoder(open_models(options), self._keep)
        self._deadline = Deadline(lambda: time.time() > until, 0)

    def __call__(self, numbers: Sequence[int]) -> tuple[list[Answer], str]:
        """Once its time is up, it gives its name too."""
        self._answers = []
        self._answerer.answer(self._decoder, self._deadline.watch(numbers), self._deadline.has_come)
        return self._answers, self._name if self._deadline.has_come() else ""

    def _keep(self, answer: Answer) -> None:
        self._answers.append(answer)
        self._deadline.answers += 1
