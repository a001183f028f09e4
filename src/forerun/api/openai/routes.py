"""OpenAI's routes, its errors and its streams."""

from collections.abc import Mapping

from forerun.api.dialect import Dialect, GenerationRoute, InfoRoute, ServedModel, StreamFormat
from forerun.api.errors import ApiError, check_model_name
from forerun.api.openai import chat, completions
from forerun.api.request import Json

_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def _error_body(error: ApiError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _server_sent_event(chunk: Json, text: str) -> str:
    return f"data: {text}\n\n"


def _list_models(served: ServedModel, path_params: Mapping[str, str]) -> Json:
    return {"object": "list", "data": [_model(served, name) for name in served.names]}


def _show_model(served: ServedModel, path_params: Mapping[str, str]) -> Json:
    return _model(served, check_model_name(path_params["name"], served.names))


def _model(served: ServedModel, name: str) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "forerun",
        "max_model_len": served.context,
    }


_STREAM = StreamFormat("text/event-stream; charset=utf-8", _server_sent_event, end="data: [DONE]\n\n")

CHAT = GenerationRoute("/v1/chat/completions", chat.translate, _STREAM, prefix_fields=("tools", "messages"))
COMPLETIONS = GenerationRoute("/v1/completions", completions.translate, _STREAM, prefix_fields=("prompt",))

OPENAI = Dialect(
    generation_routes=(CHAT, COMPLETIONS),
    info_routes=(InfoRoute("/v1/models", _list_models), InfoRoute("/v1/models/{name:path}", _show_model)),
    error_body=_error_body,
)
