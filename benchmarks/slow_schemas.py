"""How long ordinary requests take while other clients send schemas that are slow to compile.

It starts a server on loopback, and times a one-token request, a new ordinary schema and /health: with the server
idle, while eight clients wait for slow schemas, and while eight keep sending them and leaving.
"""

import argparse
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from statistics import median
from typing import Any

import httpx
import psutil

from forerun.bench.chat_client import Endpoint
from forerun.bench.own_server import own_server

ROUTE = "/v1/completions"
SLOW_PROPERTIES = 8000
ONE_TOKEN = {"prompt": "One, two,", "max_tokens": 1}
LEAVING_SECONDS = 1.0  # for which a client that leaves has waited

_serial_numbers = itertools.count()


def schema_body(properties: int) -> dict[str, Any]:
    """Each is new, so that no cache helps."""
    names = [f"unique{next(_serial_numbers)}", *(f"p{number}" for number in range(1, properties))]
    schema = {"type": "object", "properties": {name: {"type": "null"} for name in names}}
    return ONE_TOKEN | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def client_of(server: Endpoint, timeout: float | None = None) -> httpx.Client:
    return httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {server.key}"}, timeout=timeout)


@contextmanager
def slow_clients(server: Endpoint, count: int, patience: float) -> Iterator[None]:
    """Each sends slow schemas, one after another, and waits for each for `patience` seconds at most."""
    done = threading.Event()

    def keep_sending() -> None:
        with client_of(server, patience) as client:
            while not done.is_set():
                with suppress(httpx.TimeoutException):
                    reply = client.post(ROUTE, json=schema_body(SLOW_PROPERTIES))
                    assert reply.status_code in (200, 400), reply.text

    with ThreadPoolExecutor(count) as pool:
        senders = [pool.submit(keep_sending) for _ in range(count)]
        try:
            yield
        finally:
            done.set()
    for sender in senders:
        sender.result()


def report(title: str, server: Endpoint, seconds: float) -> None:
    with client_of(server) as client:
        probes: dict[str, Callable[[], httpx.Response]] = {
            "one token": lambda: client.post(ROUTE, json=ONE_TOKEN),
            "ordinary schema": lambda: client.post(ROUTE, json=schema_body(5)),
            "/health": lambda: client.get("/health"),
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
    with own_server("server", [f"--model={options.model}"]) as server:
        process = psutil.Process(server.process_id)
        with client_of(server) as client:
            client.post(ROUTE, json=schema_body(5)).raise_for_status()  # builds the grammars' vocabulary
        report("Idle", server, options.seconds / 5)
        with slow_clients(server, options.clients, patience=options.seconds + 1):
            report(f"{options.clients} clients wait for slow schemas", server, options.seconds)
        with slow_clients(server, options.clients, patience=LEAVING_SECONDS):
            report(f"{options.clients} clients send slow schemas and leave", server, options.seconds)
        time.sleep(0.5)
        before = cpu_seconds(process)
        time.sleep(2)
        print(f"CPU time in two seconds, after they have left: {cpu_seconds(process) - before:.2f} s")


if __name__ == "__main__":
    main()
