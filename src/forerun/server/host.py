"""The contract between the routes and whatever runs the model."""

from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple, Protocol

from forerun.api.call import Caller


class Ticket(NamedTuple):
    is_chat: bool
    body: bytes
    caller: Caller


class Part(NamedTuple):
    """Some events of a stream, or the one reply of any other call, each as JSON."""

    streamed: bool
    events: list[str]


class About(NamedTuple):
    names: Sequence[str]  # that the model answers to
    context: int
    memory: str  # its budget, in words


class Host(Protocol):
    about: About

    async def start(self) -> None: ...

    async def stop(self) -> None: ...

    async def is_alive(self) -> bool: ...

    async def metrics(self) -> bytes: ...

    def answer(self, ticket: Ticket) -> AsyncGenerator[Part, None]:
        """Its first part says that the call was accepted. Closing it ends the call's requests."""
