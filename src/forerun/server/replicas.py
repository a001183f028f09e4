"""Answers calls with replicas on Ray Serve, which routes them, and replaces a replica that dies."""

import asyncio
import logging
import secrets
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any, NamedTuple

import ray
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException

from forerun.api.errors import ApiError, as_api_error, queue_is_full
from forerun.cluster.connection import Cluster, users_error
from forerun.errors import ForerunError
from forerun.server.access import is_loopback
from forerun.server.host import About, Host, Part, Ticket
from forerun.server.metrics import merged
from forerun.server.prefixes import prefix_of
from forerun.server.resuming import Sent

# Its public name, in ray.serve.llm, cannot be imported without vLLM.
_ROUTER = "ray.llm._internal.serve.routing_policies.prefix_aware.prefix_aware_router.PrefixCacheAffinityRouter"
# A replica with this many more calls than another gets no new ones, whatever it has cached.
_IMBALANCE = 4
_METRICS_SECONDS = 5
_FAILURES = (ray.exceptions.RayError, RayServeException)

log = logging.getLogger("forerun")


class _Routed(NamedTuple):
    prompt: str  # the router looks for this name
    ticket: Ticket


class _Replica:
    async def __init__(self, open_host: Callable[[], Host]) -> None:  # type: ignore[misc]
        _keep_to_loopback()
        self._host = open_host()
        await self._host.start()

    async def check_health(self) -> None:
        if not await self._host.is_alive():
            raise RuntimeError("the engine has stopped")

    async def about(self) -> About:
        return self._host.about

    async def metrics(self) -> tuple[str, bytes]:
        return serve.get_replica_context().replica_id.unique_id, await self._host.metrics()

    async def answer(self, routed: _Routed) -> AsyncGenerator[Part | ApiError, None]:
        try:
            async with aclosing(self._host.answer(routed.ticket)) as parts:
                async for part in parts:
                    yield part
        except ForerunError as error:  # if it were raised, Ray would log what it quotes of the request
            yield as_api_error(error)


def _keep_to_loopback() -> None:
    """Serve opens a port on every interface for each replica, even in a cluster that is on loopback."""
    from ray.serve._private import replica

    if is_loopback(ray.util.get_node_ip_address()) and (listen := getattr(replica, "add_port_to_grpc_server", None)):
        replica.add_port_to_grpc_server = lambda server, _: listen(server, "127.0.0.1:0")


class RemoteHost:
    def __init__(self, name: str, handle: Any, most_calls: int) -> None:
        self._name, self._handle, self._room, self._secret = name, handle, most_calls, secrets.token_bytes(16)
        self.about: About = handle.about.remote().result()

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        pass

    async def is_alive(self) -> bool:
        try:
            status = (await asyncio.to_thread(serve.status)).applications.get(self._name)
        except _FAILURES:
            return False
        return bool(status and any(own.replica_states.get("RUNNING") for own in status.deployments.values()))

    async def metrics(self) -> bytes:
        with suppress(TimeoutError, *_FAILURES):
            asked = self._handle.broadcast("metrics").results_async(return_exceptions=True)
            answers = await asyncio.wait_for(asked, _METRICS_SECONDS)
            return merged(dict(answer for answer in answers if isinstance(answer, tuple)))
        return b""

    async def answer(self, ticket: Ticket) -> AsyncGenerator[Part, None]:
        if not self._room:
            raise queue_is_full()
        self._room -= 1
        try:
            routed, sent = _Routed(await asyncio.to_thread(prefix_of, ticket, self._secret), ticket), Sent()
            # Once more and no more, in case this very call is what kills them.
            for is_last in (False, True):
                parts = self._handle.options(stream=True).answer.remote(routed)
                try:
                    async for part in parts:
                        if isinstance(part, ApiError):
                            raise part
                        yield part._replace(events=sent.fresh(part.events)) if part.streamed else part
                    return
                except ray.exceptions.RayActorError:
                    if is_last:
                        raise ApiError("two replicas died during this request: send it again", status=503) from None
                    log.warning("A replica has died, so a request goes on from another")
                    sent.start_again()
                except _FAILURES as error:
                    raise as_api_error(getattr(error, "cause", error)) from None
                finally:
                    parts.cancel()
        finally:
            self._room += 1


@contextmanager
def deploy(cluster: Cluster, open_host: Callable[[], Host], most_calls: int) -> Iterator[RemoteHost]:
    """The application lasts as long as this context, and has no port of its own: calls come through the routes."""
    name, quiet = f"forerun-{secrets.token_hex(4)}", {"log_level": "ERROR", "enable_access_log": False}
    routing = {"imbalanced_threshold": _IMBALANCE, "do_eviction": True}
    deployment = serve.deployment(
        name="replica",
        num_replicas=cluster.replicas,
        ray_actor_options=cluster.resources,
        max_ongoing_requests=most_calls + 1,
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.1,
        health_check_period_s=2,
        logging_config=quiet,
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER, request_router_kwargs=routing),
    )(_Replica)
    logging.getLogger("ray.serve").setLevel(logging.CRITICAL)
    serve.start(proxy_location="Disabled", logging_config=quiet)
    try:
        try:
            handle = serve.run(deployment.bind(open_host), name=name, route_prefix=None)
        except RuntimeError as error:
            raise users_error(error) from None
        yield RemoteHost(name, handle, most_calls)
    finally:
        serve.delete(name)
