"""The contract between the routes and whatever runs the model."""

from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple, Protocol

from forerun.api.call import Caller
from forerun.api.dialect import GenerationRoute


class Ticket(NamedTuple):
    """A call as it arrived. The host parses its body."""

    route: GenerationRoute
    body: bytes
    caller: Caller


class Frame(NamedTuple):
    """Text that is ready to send: what one token adds to a stream, a stream's opening or closing, or a whole reply."""

    text: str
    # By these a stream can go on from another replica, whatever its dialect.
    choice: int | None = None
    token_id: int | None = None


class Part(NamedTuple):
    """Some frames of a stream, or the one frame of any other reply."""

    streamed: bool
    frames: list[Frame]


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
