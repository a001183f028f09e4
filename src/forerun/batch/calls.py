"""From a row to a call of the API, and from its reply to a line of output."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.api.call import Call, Caller, Json, Service
from forerun.api.chat import ChatCall
from forerun.api.completions import CompletionCall
from forerun.engine.decoder import make_decoders
from forerun.engine.loaded import LoadedModels
from forerun.errors import ForerunError
from forerun.prompts.rows import Row
from forerun.recipes.recipe import Recipe
from forerun.sampling.options import Sampling

# A plain row may set these. Its other fields are the user's own business.
_OPTIONS = (
    *("max_tokens", "min_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "stop_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "response_format", "regex"),
    *("prediction", "top_h", "typical_p"),
)
_CHAT_OPTIONS = ("max_completion_tokens", "tools", "tool_choice", "parallel_tool_calls", "chat_template_kwargs")


@dataclass(frozen=True)
class Asker:
    service: Service
    system: str | None
    raw: bool

    def call(self, row: Row, index: int) -> Call:
        fields, caller = row.fields, Caller(row=index)
        if isinstance(body := fields.get("body"), dict):
            url = fields.get("url") or ("/v1/chat/completions" if "messages" in body else "/v1/completions")
            if url not in ("/v1/chat/completions", "/v1/completions"):
                raise ForerunError(f"url must be /v1/chat/completions or /v1/completions, not {url!r:.60}")
            return (CompletionCall if url == "/v1/completions" else ChatCall)(self.service, body, caller)
        prompt, options = row.prompt(), {name: fields[name] for name in _OPTIONS if name in fields}
        if isinstance(options.get("prediction"), str):  # a data set's own column, most likely
            del options["prediction"]
        if isinstance(prompt, str) and self.raw:
            return CompletionCall(self.service, {"prompt": prompt, **options}, caller, default_tokens=None)
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if (system := fields.get("system") or self.system) and messages[0].get("role") not in ("system", "developer"):
            messages = [{"role": "system", "content": system}, *messages]
        options |= {name: fields[name] for name in _CHAT_OPTIONS if name in fields}
        return ChatCall(self.service, {"messages": messages, **options}, caller)


def open_asker(
    options: Mapping[str, Any], name: str, recipe: Recipe, defaults: Sampling, system: str | None, raw: bool
) -> Asker:
    (decoder,) = make_decoders(LoadedModels(**options), [recipe])
    decoder.request([0], defaults)  # a mistake in the options is not every row's
    return Asker(Service(decoder, name, defaults), system, raw)


def answered(row: Row, call: Call) -> Json:
    for request in call.requests:
        if request.error:
            raise request.error
    reply = call.whole()
    choice, usage = reply["choices"][0], reply["usage"]
    message = choice.get("message") or {"content": choice["text"]}
    line = {"text": message["content"] or "", "finish_reason": choice["finish_reason"]}
    line |= {name: message[name] for name in ("reasoning_content", "tool_calls") if name in message}
    line |= {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
    if any(request.output and request.output.guarantee == "lossy" for request in call.requests):
        line["guarantee"] = "lossy"
    if isinstance(row.fields.get("body"), dict):
        line |= {"response": {"status_code": 200, "request_id": reply["id"], "body": reply}, "error": None}
    return _labels(row) | line


def failed(row: Row, error: Exception) -> Json:
    return _labels(row) | {"text": None, "error": {"code": getattr(error, "code", None), "message": str(error)}}


def _labels(row: Row) -> Json:
    labels = {name: row.fields[name] for name in ("id", "custom_id", "question_id") if name in row.fields}
    return {name: value if isinstance(value, int | str) else row.label(name) for name, value in labels.items()}
