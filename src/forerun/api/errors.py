"""Why a call was refused. Each dialect has its own way to tell its client."""

from collections.abc import Sequence

from forerun.errors import EngineError, ForerunError, TooLongError


class ApiError(ForerunError):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # the field at fault
        self.status = status  # in HTTP
        self.code = code  # for programs to match on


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
