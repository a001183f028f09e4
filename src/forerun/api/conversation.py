"""From a chat's messages and tools to its prompt."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any

from forerun.api.bodies import ChatBody, Message, PastCall, Tool
from forerun.api.errors import ApiError
from forerun.api.json_counts import VALUE_MARKS, count_marks, outside_strings
from forerun.errors import ForerunError, TooLongError
from forerun.models.chat_template import ChatTemplate
from forerun.models.control_tokens import MOST_VALUES
from forerun.models.tokenizer import Tokenizer, check_message_count

Turn = dict[str, Any]

# For a model whose template says nothing of tools. The tags are Hermes's, which most models have met.
_TOOL_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON between tags:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


def encode_conversation(tokenizer: Tokenizer, body: ChatBody, tools: Sequence[Tool], context: int) -> list[int]:
    if tokenizer.chat_template is None:
        raise ApiError("the model has no chat template: use /v1/completions, or an instruct model", "messages")
    if taken := body.chat_template_kwargs.keys() & {"messages", "tools"}:
        raise ApiError(f"chat_template_kwargs cannot set {min(taken)}: it has its own field", "chat_template_kwargs")
    check_message_count(len(body.messages), context)
    _check_past_arguments(body.messages)
    turns = [_turn(message, number) for number, message in enumerate(body.messages)]
    described = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools]
    variables = {**body.chat_template_kwargs, "tools": described or None}
    if (template := tokenizer.tool_template) and (tools or any("tool_calls" in turn for turn in turns)):
        return tokenizer.encode_chat(turns, variables, template.render, context)
    return tokenizer.encode_chat(
        turns, variables, partial(_render_with_tools_as_text, tokenizer.chat_template), context
    )


def _render_with_tools_as_text(
    template: ChatTemplate, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    """Does the part of a template that knows of tools, so the tags that it adds may be control tokens."""
    tools = variables["tools"]
    variables = {**variables, "tools": None}
    turns = _without_tool_roles(messages)
    if not tools:
        return template.render(turns, variables)
    instructions = _TOOL_INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    first, *later = turns
    if first["role"] == "system":
        return template.render([{**first, "content": f"{first['content']}\n\n{instructions}"}, *later], variables)
    try:
        return template.render([{"role": "system", "content": instructions}, *turns], variables)
    except TooLongError:
        raise
    except ForerunError:  # some templates have no system role
        return template.render([{**first, "content": f"{instructions}\n\n{first['content']}"}, *later], variables)


def _turn(message: Message, number: int) -> Turn:
    if message.content is None and message.role != "assistant":
        raise ApiError(f"messages[{number}].content is required", f"messages[{number}].content")
    turn = message.model_dump(exclude_none=True, include={"name", "reasoning_content", "tool_call_id"})
    turn["role"] = "system" if message.role == "developer" else message.role
    turn["content"] = message.content or message.refusal or ""
    if message.tool_calls:
        turn["tool_calls"] = list(map(_past_call, message.tool_calls))
    return turn


def _check_past_arguments(messages: Sequence[Message]) -> None:
    """They are JSON within strings, so the limits on a body's values have not counted them."""
    given = (call.function.arguments for message in messages for call in message.tool_calls)
    texts = [arguments.encode(errors="replace") for arguments in given if isinstance(arguments, str)]
    if sum(map(len, texts)) <= MOST_VALUES:
        return
    if sum(count_marks(outside_strings(text), VALUE_MARKS) for text in texts) > MOST_VALUES:
        raise ApiError(f"the past calls' arguments hold more than {MOST_VALUES:,} values: send fewer", "messages")


def _past_call(call: PastCall) -> Turn:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # templates expect an object, but a model may have written anything
            arguments = json.loads(arguments or "{}")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _without_tool_roles(turns: Sequence[Mapping[str, Any]]) -> list[Turn]:
    plain: list[Turn] = []
    for are_results, run in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if are_results:  # they share a turn, since templates want the roles to alternate
            results = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for turn in map(dict, run):
            calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in turn.pop("tool_calls", ())]
            plain.append({**turn, "content": "\n".join(filter(None, [turn["content"], *calls]))})
    return plain


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
