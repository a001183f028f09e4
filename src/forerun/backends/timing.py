"""Timing passes."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.backends.base import Backend, Cache, PassSpec, chain_rows

Name = TypeVar("Name")


def run_chain(backend: Backend, cache: Cache, rows: int, outputs: int, wanted: NDArray[np.bool_] | None = None) -> None:
    backend.commit(cache, ())
    tokens = [(37 * row) % backend.vocab_size for row in range(rows)]
    backend.forward([chain_rows(cache, tokens, outputs)], PassSpec(wanted=wanted))


def median_seconds(jobs: Mapping[Name, Callable[[], object]], rounds: int = 5) -> dict[Name, float]:
    """The jobs take turns, so that a machine whose speed drifts treats them alike."""
    timings: dict[Name, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            timings[name].append(time.perf_counter() - start)
    return {name: median(seconds) for name, seconds in timings.items()}
