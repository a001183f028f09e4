"""The time from launching `forerun generate` to its first token, and the weights' memory against the file's size.

The first start has an empty cache folder of its own. The model's file, and then its packed copy, are in the page
cache, except in the last start. Further options go to `forerun generate`.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from forerun.backends.native.backend import NativeBackend
from forerun.engine.store import ModelStore
from forerun.models.model import Model

_PROMPT = "What is the capital of France?"


class Start(NamedTuple):
    first_token_seconds: float
    exit_seconds: float


def generate(model: str, options: list[str]) -> Start:
    command = [sys.executable, "-m", "forerun", "generate", _PROMPT, "-m", model, "--max-tokens=2", "--temperature=0"]
    start = time.perf_counter()
    with subprocess.Popen(
        command + options, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert child.stdout
        child.stdout.read(1)
        first_token = time.perf_counter()
        _, errors = child.communicate()
    if child.returncode:
        sys.exit(errors.decode())
    return Start(first_token - start, time.perf_counter() - start)


def weights_memory(model: str) -> int:
    """What loading adds to the resident memory, once every weight has been touched."""
    models = ModelStore(model)
    before = psutil.Process().memory_info().rss
    target = models.load_target()
    assert isinstance(target, NativeBackend)
    target.loaded.arena.bytes()[::4096].sum()
    return psutil.Process().memory_info().rss - before


def drop_from_page_cache(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file, a folder or a hub name")
    parser.add_argument("--starts", type=int, default=5, help="how many second starts to take the median of")
    options, others = parser.parse_known_args()
    files = Model(options.model).checkpoint.paths
    file_bytes = sum(path.stat().st_size for path in files)
    with tempfile.TemporaryDirectory(dir=Path.home()) as folder:  # /tmp may be held in memory
        os.environ["FORERUN_CACHE"] = folder
        first = generate(options.model, others)
        print(f"First start: first token at {first.first_token_seconds:.2f} s, exit at {first.exit_seconds:.2f} s")
        seconds = [generate(options.model, others).first_token_seconds for _ in range(options.starts)]
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"Second start: first token at {statistics.median(seconds):.2f} s ({spread})")
        if hasattr(os, "posix_fadvise"):
            drop_from_page_cache(list(Path(folder).rglob("*.packed")))
            cold = generate(options.model, others)
            print(f"Second start, with the copy read from disk: first token at {cold.first_token_seconds:.2f} s")
        memory = weights_memory(options.model)
    print(f"Weights: {memory / 1e6:.0f} MB, {memory / file_bytes:.2f} times the file's {file_bytes / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
