"""The fields of a request's body."""

import difflib
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from forerun.api import limits
from forerun.api.errors import ApiError, unsupported

_MOST_FIELDS = 256


class Fields(BaseModel):
    """A null is the same as no field."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)
    ignored: ClassVar[set[str]] = set()  # they cannot affect the answer
    only: ClassVar[dict[str, list[object]]] = {}  # not implemented, except at these values

    @model_validator(mode="before")
    @classmethod
    def _keep_what_matters(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        present = {name: value for name, value in given.items() if value is not None and name not in cls.ignored}
        for name in present.keys() & cls.only.keys():
            if present.pop(name) not in cls.only[name]:
                raise unsupported(name)
        if cls.model_config.get("extra") == "forbid" and len(present) > _MOST_FIELDS:
            raise ValueError(f"it has more than {_MOST_FIELDS} fields")  # each unknown one would get its own error
        return present


def _whole(value: Any) -> Any:
    """Some languages write every number with a decimal point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _at_most(count: int) -> BeforeValidator:
    """Refuses a long list before its items are checked, which `max_length` does not."""

    def check(value: Any) -> Any:
        if isinstance(value, list) and len(value) > count:
            raise ValueError(f"it has more than {count:,} items: send fewer")
        return value

    return BeforeValidator(check)


def _biases(given: Any) -> Any:
    """Stops at the first mistake, where pydantic would describe them all."""
    for bias in given.values() if isinstance(given, dict) else ():
        if type(bias) not in (int, float) or not -100 <= bias <= 100:
            raise ValueError("each bias must be a number from -100 to 100")
    return given


def _listed(value: Any) -> Any:
    return [value] * bool(value) if isinstance(value, str) else value


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind not in ("text", "refusal"):
            raise ApiError(f"content of type {kind!r:.40} is not supported: this model reads text only", "messages")
        if not isinstance(kind, str) or not isinstance(part.get(kind), str):
            raise ValueError('each part must be like {"type": "text", "text": "..."}')
        texts.append(part[kind])
    return "\n".join(texts)


_FIRST_ERROR_ONLY = Field(fail_fast=True)  # a long list of mistakes would take seconds to describe
Integer = Annotated[int, BeforeValidator(_whole)]
Content = Annotated[str, BeforeValidator(_joined)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.STOP_CHARACTERS)]


class StreamOptions(Fields):
    ignored = {"include_obfuscation"}
    only = {"continuous_usage_stats": [False]}
    include_usage: bool = False


class JsonSchema(Fields):
    ignored = {"name", "description", "strict"}
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="before")
    @classmethod
    def _point_to_the_schemas_place(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("schema") is not None:
            form = '{"type": "json_schema", "json_schema": {"schema": ...}}'
            raise unsupported("response_format.schema", f"write response_format as {form}")
        return given


class Prediction(Fields):
    type: Literal["content"]
    content: Content


class Body(Fields):
    ignored = {
        *("user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt"),
    }
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Integer = Field(1, ge=1, le=limits.SAMPLES)
    max_tokens: Integer | None = None
    temperature: float | None = Field(None, ge=0, le=limits.TEMPERATURE)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Annotated[dict[str, float], BeforeValidator(_biases)] | None = None
    seed: Integer | None = None
    stop: Annotated[list[Stop], _at_most(limits.STOPS), BeforeValidator(_listed)] | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None

    # Beyond OpenAI's, under vLLM's names where it has them.
    top_k: Integer | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    top_h: float | None = Field(None, ge=0, le=1)
    typical_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = None
    min_tokens: Integer | None = None
    stop_token_ids: Annotated[list[Integer], _at_most(limits.STOPS)] | None = None
    ignore_eos: bool = False
    regex: str | None = Field(None, max_length=limits.REGEX_CHARACTERS)
    cache_salt: str = ""
    speculate: Any = True


class CompletionBody(Body):
    only = {"suffix": [""]}
    prompt: Any
    echo: bool = False
    logprobs: Integer | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    best_of: Integer | None = None


class Message(Fields):
    # Clients send a reply back with whatever their library has added to it.
    model_config = ConfigDict(extra="ignore")
    only = {"audio": [], "function_call": []}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_call_id: str | None = None
    tool_calls: Annotated[list["PastCall"], _FIRST_ERROR_ONLY] = []


class CalledFunction(Fields):
    model_config = ConfigDict(extra="ignore")
    name: str
    arguments: str | dict[str, Any] = "{}"


class PastCall(Fields):
    model_config = ConfigDict(extra="ignore")
    id: str = ""
    function: CalledFunction


class Function(Fields):
    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(Body):
    only = {
        "modalities": [["text"], []],
        "reasoning_effort": ["medium"],
        "verbosity": ["medium"],
        "functions": [[]],
        "function_call": ["none"],
        **{name: [] for name in ("audio", "moderation", "web_search_options")},
    }
    messages: Annotated[list[Message], _FIRST_ERROR_ONLY, Field(min_length=1), _at_most(limits.MESSAGES)]
    max_completion_tokens: Integer | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    tools: Annotated[list[Tool], _at_most(limits.TOOLS)] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}


F = TypeVar("F", bound=Fields)


def parse(kind: type[F], body: object) -> F:
    if not isinstance(body, dict):
        raise ApiError("the body must be a JSON object")
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        first = error.errors(include_url=False, include_context=False, include_input=False)[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"])[1:200]
    if first["type"] == "extra_forbidden":
        names = _field_names(kind, first["loc"][:-1])
        close = difflib.get_close_matches(str(first["loc"][-1])[:200], names, n=1, cutoff=0.75)
        raise unsupported(param, *(f"did you mean {name}?" for name in close))
    if first["type"] == "missing":
        raise ApiError(f"{param} is required", param, code="missing_required_parameter")
    reason = "Input should be an object" if first["type"] == "model_type" else first["msg"]
    raise ApiError(f"{param or 'the body'}: {reason.removeprefix('Value error, ')}", param, code="invalid_value")


def _field_names(kind: type[Fields], path: tuple[int | str, ...]) -> list[str]:
    """The fields of the object at `path` within a body."""
    for name in path:
        if isinstance(name, str):
            annotation = kind.model_fields[name].annotation
            kind = next(t for t in (*get_args(annotation), annotation) if isinstance(t, type) and issubclass(t, Fields))
    return [field.alias or name for name, field in kind.model_fields.items()]
