"""/v1/chat/completions"""

import random
import string
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from forerun.api.bodies import ChatBody, parse
from forerun.api.call import Call, Caller, Json, Service, finite
from forerun.api.conversation import encode_conversation
from forerun.api.errors import ApiError
from forerun.api.splitter import Piece, Splitter
from forerun.api.tools import choose_tools
from forerun.engine.results import Chunk
from forerun.models.control_tokens import TOOL_MARKERS
from forerun.models.reader import check_prompt
from forerun.models.reasoning import find_thinking
from forerun.sampling.logprobs import Logprob

_CALL_ID_LENGTH = 9  # Mistral's templates refuse any other


@dataclass
class _Choice:
    splitter: Splitter
    id_seed: str
    texts: dict[str, list[str]] = field(default_factory=lambda: {"content": [], "reasoning_content": []})
    calls: list[Json] = field(default_factory=list)
    surplus: bool = False  # a second call has begun where only one is wanted
    logprobs: list[Json] = field(default_factory=list)
    finish_reason: str | None = None


class ChatCall(Call):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, given: object, caller: Caller) -> None:
        body = parse(ChatBody, given)
        super().__init__(service, body, caller)
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        limit = {"max_tokens": body.max_completion_tokens} if body.max_completion_tokens else {}
        sampling = self._sampling(logprobs=body.top_logprobs if body.logprobs else None, **limit)
        self._logprobs, self._tool_choice = body.logprobs, choose_tools(body)
        tokenizer, tools = self._tokenizer, self._tool_choice.tools
        prompt = encode_conversation(tokenizer, body, tools, self._context)
        check_prompt(prompt, self._model.vocab_size, self._context)
        thinking = find_thinking(tokenizer, prompt, chat=True)
        grammar = self._compile(self._tool_choice.rules(sampling, tokenizer), thinking, "tools" if tools else None)
        marks = (*(TOOL_MARKERS if tools else ()), *(thinking[:2] if thinking else ()))
        markers = frozenset(tokenizer.special_ids[mark] for mark in marks if mark in tokenizer.special_ids)
        self._add_samples(prompt, sampling, replace(self._extras, grammar=grammar, markers=markers))
        names = [tool.function.name for tool in tools]
        self._choices = [
            _Choice(Splitter(thinking, names), f"{caller.reply_id} {n}") for n in range(len(self.requests))
        ]

    def opening(self) -> Iterator[Json]:
        for index in range(len(self.requests)):
            yield self._event(index, {"delta": {"role": "assistant", "content": "", "refusal": None}})

    def _read(self, index: int, chunk: Chunk) -> list[Json]:
        choice = self._choices[index]
        was_thinking = choice.splitter.is_thinking
        pieces = choice.splitter.feed(chunk.text, last=chunk.output is not None)
        self._reasoning_tokens += was_thinking or choice.splitter.is_thinking
        events: list[Json] = [{"delta": delta} for piece in pieces if (delta := self._delta(choice, piece))]
        if chunk.logprob and chunk.token_id not in self.requests[index].end_tokens:
            rivals = list(map(self._logprob, chunk.logprob.top))
            choice.logprobs.append({**self._logprob(chunk.logprob), "top_logprobs": rivals})
            events = events or [{"delta": {"content": ""}}]
            events[0]["logprobs"] = {"content": choice.logprobs[-1:], "refusal": None}
        if chunk.output:
            called = choice.calls and chunk.output.finish_reason == "stop"
            choice.finish_reason = "tool_calls" if called else chunk.output.finish_reason
            events.append({"delta": {}, "finish_reason": choice.finish_reason})
        return events

    def _delta(self, choice: _Choice, piece: Piece) -> Json | None:
        kind, text = piece
        if kind in choice.texts:
            choice.texts[kind].append(text)
            return {kind: text}
        choice.surplus |= kind == "name" and bool(choice.calls) and not self._tool_choice.several
        if choice.surplus:
            return None
        if kind == "arguments":
            choice.calls[-1]["function"]["arguments"] += text
            return {"tool_calls": [{"index": len(choice.calls) - 1, "function": {"arguments": text}}]}
        dice = random.Random(f"{choice.id_seed} {len(choice.calls)}")
        call_id = "".join(dice.choices(string.ascii_letters + string.digits, k=_CALL_ID_LENGTH))
        call = {"id": call_id, "type": "function", "function": {"name": text, "arguments": ""}}
        choice.calls.append({**call, "function": {"name": text, "arguments": ""}})
        return {"tool_calls": [{"index": len(choice.calls) - 1, **call}]}

    def _whole_choice(self, index: int) -> Json:
        choice = self._choices[index]
        content, reasoning = ("".join(parts) for parts in choice.texts.values())
        message: Json = {"role": "assistant", "content": content or (None if choice.calls else ""), "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if choice.calls:
            message["tool_calls"] = choice.calls
        logprobs = {"content": choice.logprobs, "refusal": None} if self._logprobs else None
        return {"message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason}

    def _logprob(self, entry: Logprob) -> Json:
        data = self._tokenizer.token_bytes(entry.token_id)
        return {"token": entry.text, "logprob": finite(entry.logprob), "bytes": list(data)}
