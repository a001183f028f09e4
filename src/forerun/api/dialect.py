"""What a dialect gives the server. To add one, make a folder like `openai/` and add a line to `registry.py`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from forerun.api.call import Call, Caller, Service
from forerun.api.errors import ApiError
from forerun.api.events import Result, TokenEvent
from forerun.api.request import GenerationRequest, Json


class Writer(Protocol):
    """Writes one call's reply. A stream is `opening`, `chunks` for each token, and `closing`. Any other is `whole`.

    It may keep state from one event to the next. It must take nothing from the clock or from chance that it can take
    from the `Caller`, because another replica may have to go on with the stream.
    """

    def opening(self) -> list[Json]: ...

    def chunks(self, event: TokenEvent) -> list[Json]: ...

    def closing(self, result: Result) -> list[Json]: ...

    def whole(self, result: Result) -> Json: ...


@dataclass(frozen=True)
class StreamFormat:
    media_type: str
    frame: Callable[[Json, str], str]
    """From a chunk and its JSON to the text that is sent."""
    end: str = ""
    """Sent last, even after an error."""


@dataclass(frozen=True)
class GenerationRoute:
    """A POST that runs the model. Ray sends it to the replicas with each call, so its functions must be importable."""

    path: str
    translate: Callable[[Service, object, Caller], tuple[GenerationRequest, Writer]]
    """Takes the parsed body. Raises ApiError for a field that is wrong, or beyond its bound in `limits`."""
    stream_format: StreamFormat
    prefix_fields: Sequence[str]
    """The fields that make up the prompt, in its order. A cluster sends calls that begin alike to one replica."""
    model_field: str = "model"
    salt_field: str = "cache_salt"

    def open(self, service: Service, body: object, caller: Caller) -> tuple[Call, Writer]:
        request, writer = self.translate(service, body, caller)
        return Call(service, request, caller), writer


class ServedModel(NamedTuple):
    names: Sequence[str]
    context: int
    created: int  # when the server started, in Unix time


@dataclass(frozen=True)
class InfoRoute:
    """A GET that describes what is served."""

    path: str  # it may have parameters, as in /models/{name}
    describe: Callable[[ServedModel, Mapping[str, str]], Json]
    """Takes the path's parameters. May raise ApiError."""


@dataclass(frozen=True)
class Dialect:
    generation_routes: Sequence[GenerationRoute]
    info_routes: Sequence[InfoRoute]
    error_body: Callable[[ApiError], Json]
    """The reply to a call that is refused, and the last chunk of a stream that fails."""
    key_header: str | None = None
    """A header that holds the bare API key, for clients that do not send `Authorization: Bearer KEY`."""

    @property
    def paths(self) -> list[str]:
        return [route.path for route in self.generation_routes] + [route.path for route in self.info_routes]
