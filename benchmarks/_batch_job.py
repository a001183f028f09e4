"""Runs `forerun batch` in a process of its own, for the benchmarks that measure the whole command."""

import os
import subprocess
import sys
import time
from typing import NamedTuple

_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class Cost(NamedTuple):
    seconds: float
    peak_megabytes: float


def run_batch(*arguments: object) -> Cost:
    command = [sys.executable, "-m", "forerun", "batch", *map(str, arguments)]
    start = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return Cost(time.perf_counter() - start, usage.ru_maxrss * _RSS_UNIT_BYTES / 1e6)
