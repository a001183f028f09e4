"""Joins a cluster, or starts one."""

import logging
import os
import re
import secrets
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

from forerun.cluster.shares import Cluster, share
from forerun.cluster.spread import LOCAL, Spread
from forerun.errors import ForerunError, check_integer, first_line
from forerun.machine import default_threads

# Ray would take a third of the memory, and results only pass through.
_LOCAL_STORE_BYTES = 2**30
_CONNECT_SECONDS = 5

log = logging.getLogger("forerun")


@contextmanager
def connect(spread: Spread, options: Mapping[str, Any]) -> Iterator[Cluster]:
    """`options` are those of an engine. Results must be printed afterwards."""
    if (threads := options["threads"]) is not None:
        check_integer("threads", threads, 1, 1024)
    if options["device"].startswith("cuda:"):
        raise ForerunError("Ray chooses each replica's GPU: say --device cuda")
    if options["backend"] == "tensor-parallel":
        raise ForerunError("a replica holds the whole model: leave out --backend or --ray")
    is_local = spread.address == LOCAL
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # or Ray Data's own actors cause a false alarm
    if is_local:  # Ray reads these when it is imported
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on any system, this keeps it to loopback
        os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    import ray

    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    sigterm_handler = signal.getsignal(signal.SIGTERM)  # Ray replaces it
    try:
        with _silence():
            if is_local:
                _start(max(default_threads(), (spread.replicas or 1) * (threads or 1)), quiet)
            else:
                _join(spread.address, quiet)
        signal.signal(signal.SIGTERM, sigterm_handler if callable(sigterm_handler) else _exit)
        cluster = share(spread, options, [node["Resources"] for node in ray.nodes() if node["Alive"]])
        if not is_local and (room := cluster.room_in(ray.available_resources())) < cluster.replicas:
            log.warning("The cluster has free room for %d of %d replicas, and the rest wait", room, cluster.replicas)
        with redirect_stdout(sys.stderr):  # where Ray reports a worker's death
            yield cluster
    finally:
        ray.shutdown()
        signal.signal(signal.SIGTERM, sigterm_handler)


def users_error(error: Exception) -> ForerunError:
    """Ray reports a replica's failure as text, with a traceback in it."""
    if ours := re.findall(r"^forerun\.errors\.\w+: (.+)$", str(error), re.MULTILINE):
        return ForerunError(ours[-1])
    last = next((line for line in reversed(str(error).splitlines()) if line.strip()), type(error).__name__)
    return ForerunError(f"a replica failed ({last.strip()}): see Ray's logs")


def _start(cores: int, options: dict[str, Any]) -> None:
    import ray

    # Even with the dashboard and usage reports off, the dashboard's process asks the clouds' metadata addresses.
    with mock.patch("ray._private.node.Node.start_api_server"):
        ray.init(LOCAL, num_cpus=cores, include_dashboard=False, object_store_memory=_LOCAL_STORE_BYTES, **options)


def _join(address: str, options: dict[str, Any]) -> None:
    import ray

    try:
        if address != "auto":  # Ray would go on trying for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        ray.init(address, **options)
    except (OSError, ValueError, OverflowError, RuntimeError, ray.exceptions.RayError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ForerunError(f"cannot join Ray at {address} ({cause}): give HOST:PORT, auto or local") from None


@contextmanager
def _silence() -> Iterator[None]:
    """Ray's own processes and its C++ write notices straight to standard output and error."""
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    try:
        with Path(os.devnull).open("wb") as nothing:
            for stream in saved:
                os.dup2(nothing.fileno(), stream)
        yield
    finally:
        for stream, copy in saved.items():
            os.dup2(copy, stream)
            os.close(copy)


def _exit(number: int, _: object) -> None:
    """Ray's own handler would print a stack trace."""
    raise SystemExit(128 + number)
