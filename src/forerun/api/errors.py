"""Errors as OpenAI's clients expect them."""

from collections.abc import Sequence
from typing import Any

from forerun.errors import EngineError, ForerunError, TooLongError

_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(ForerunError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def unsupported(param: str, advice: str = "leave it out") -> ApiError:
    return ApiError(f"{param} is not supported: {advice}", param, code="unsupported_parameter")


def check_model_name(name: str, names: Sequence[str]) -> str:
    if name not in names:
        message = f"the model {name!r:.200} is not here: ask for {names[0]}, or set --served-model-name"
        raise ApiError(message, "model", 404, "model_not_found")
    return name


def queue_is_full() -> ApiError:
    return ApiError("the queue is full: try again shortly", status=429, code="rate_limit_exceeded")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, EngineError):
        return ApiError(str(error), status=500)
    if isinstance(error, ForerunError):
        return ApiError(str(error), code="context_length_exceeded" if isinstance(error, TooLongError) else None)
    # Its message might quote another user's text.
    return ApiError(f"the engine failed on this request ({type(error).__name__}): see its log", status=500)
