"""How long ordinary requests take while other clients send schemas that are slow to compile.

It starts a server on loopback, and times a one-token request, a new ordinary schema and /health: with the server
idle, while eight clients wait for slow schemas, and while eight keep sending them and leaving.
"""

import argparse
import itertools
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from statistics import median
from typing import Any

import httpx
import psutil

SLOW_PROPERTIES = 8000
ONE_TOKEN = {"prompt": "One, two,", "max_tokens": 1}
LEAVING_SECONDS = 1.0  # for which a client that leaves has waited

_serial_numbers = itertools.count()


def schema_body(properties: int) -> dict[str, Any]:
    """Each is new, so that no cache helps."""
    names = [f"unique{next(_serial_numbers)}", *(f"p{number}" for number in range(1, properties))]
    schema = {"type": "object", "properties": {name: {"type": "null"} for name in names}}
    return ONE_TOKEN | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@contextmanager
def serving(model: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "forerun", "serve", "--model", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            for line in server.stderr:
                if ready := re.search(r"Serving .* at (\S+)", line):
                    yield f"{ready[1]}/v1/completions", psutil.Process(server.pid)
                    return
                print(line, end="", file=sys.stderr)
            raise SystemExit("the server did not start")
        finally:
            server.kill()


@contextmanager
def slow_clients(url: str, count: int, patience: float) -> Iterator[None]:
    """Each sends slow schemas, one after another, and waits for each for `patience` seconds at most."""
    done = threading.Event()

    def keep_sending() -> None:
        with httpx.Client(timeout=patience) as client:
            while not done.is_set():
                with suppress(httpx.TimeoutException):
                    reply = client.post(url, json=schema_body(SLOW_PROPERTIES))
                    assert reply.status_code in (200, 400), reply.text

    with ThreadPoolExecutor(count) as pool:
        senders = [pool.submit(keep_sending) for _ in range(count)]
        try:
            yield
        finally:
            done.set()
    for sender in senders:
        sender.result()


def report(title: str, url: str, seconds: float) -> None:
    with httpx.Client(timeout=None) as client:
        probes: dict[str, Callable[[], httpx.Response]] = {
            "one token": lambda: client.post(url, json=ONE_TOKEN),
            "ordinary schema": lambda: client.post(url, json=schema_body(5)),
            "/health": lambda: client.get(httpx.URL(url).join("/health")),
        }
        times: dict[str, list[float]] = {name: [] for name in probes}
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            for name, probe in probes.items():
                start = time.perf_counter()
                probe().raise_for_status()
                times[name].append(time.perf_counter() - start)
            time.sleep(0.1)
    print(title)
    for name, taken in times.items():
        print(f"  {name}: median {median(taken):.3f} s, worst {max(taken):.3f} s, of {len(taken)}", flush=True)


def cpu_seconds(server: psutil.Process) -> float:
    total = 0.0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=15, help="for each case")
    options = parser.parse_args()
    with serving(options.model) as (url, server):
        httpx.post(url, json=schema_body(5), timeout=None).raise_for_status()  # builds the grammars' vocabulary
        report("Idle", url, options.seconds / 5)
        with slow_clients(url, options.clients, patience=options.seconds + 1):
            report(f"{options.clients} clients wait for slow schemas", url, options.seconds)
        with slow_clients(url, options.clients, patience=LEAVING_SECONDS):
            report(f"{options.clients} clients send slow schemas and leave", url, options.seconds)
        time.sleep(0.5)
        before = cpu_seconds(server)
        time.sleep(2)
        print(f"CPU time in two seconds, after they have left: {cpu_seconds(server) - before:.2f} s")


if __name__ == "__main__":
    main()
