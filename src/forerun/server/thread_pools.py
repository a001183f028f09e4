"""Threads for the work that would stall the event loop: parsing, tokenizing and encoding."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from forerun.server.heap import trim_heap

T = TypeVar("T")

_LIGHT_THREADS = 4
_TRIM_DELAY_SECONDS = 0.1  # by then, a refused call has let go of its body


class ThreadPools:
    """Light work never waits for heavy work, and in each pool the tenants take turns."""

    def __init__(self) -> None:
        self._light = _Pool(_LIGHT_THREADS)
        self._heavy = _Pool(1)  # more would only take the GIL from the engine, and multiply the memory in use
        self._next_trim: asyncio.TimerHandle | None = None

    async def run(self, tenant: str, work: Callable[[], T], heavy: bool) -> T:
        if not heavy:
            return await self._light.run(tenant, work)
        try:
            return await self._heavy.run(tenant, work)
        finally:
            self._trim_heap_soon()

    def _trim_heap_soon(self) -> None:
        """A run of heavy work is followed by one trim, since until it ends the memory is reused."""
        if self._next_trim:
            self._next_trim.cancel()
        self._next_trim = asyncio.get_running_loop().call_later(_TRIM_DELAY_SECONDS, trim_heap)


class _Pool:
    def __init__(self, threads: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "forerun-pool")
        # A tenant's backlog waits here, and not in the executor's queue ahead of the others.
        self._gates = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(threads))

    async def run(self, tenant: str, work: Callable[[], T]) -> T:
        async with self._gates[tenant]:
            return await asyncio.get_running_loop().run_in_executor(self._executor, work)
