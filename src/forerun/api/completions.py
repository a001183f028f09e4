"""/v1/completions"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from forerun.api import limits
from forerun.api.bodies import CompletionBody, parse
from forerun.api.call import Call, Caller, Json, Service, finite
from forerun.api.errors import ApiError, unsupported
from forerun.engine.request import Request
from forerun.engine.results import Chunk
from forerun.models.reader import check_prompt
from forerun.models.reasoning import find_thinking
from forerun.sampling.grammar import answer_rules
from forerun.sampling.logprobs import Logprob

_DEFAULT_TOKENS = 16
_ECHOED_TOKENS_PER_ENTRY = 32  # their text costs about as much as one log-probability


@dataclass
class _Choice:
    echo: str | None  # the prompt, until it has been sent
    offset: int  # of the next token, in characters from the start of the prompt
    parts: list[Json] = field(default_factory=list)


class CompletionCall(Call):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, service: Service, given: object, caller: Caller, default_tokens: int | None = _DEFAULT_TOKENS):
        body = parse(CompletionBody, given)
        super().__init__(service, body, caller)
        if body.best_of not in (None, 1, body.n):
            raise unsupported("best_of", "ask for n samples with logprobs, and choose among them")
        prompts = _as_list(body.prompt, body.n)
        # With no tokens wanted, one is still computed, as the last step of reading the prompt.
        self._silent = body.max_tokens == 0
        wanted = service.defaults.max_tokens or default_tokens if body.max_tokens is None else body.max_tokens or 1
        sampling = self._sampling(max_tokens=wanted, logprobs=body.logprobs)
        extras = replace(self._extras, score_prompt=body.echo and body.logprobs is not None)
        self._echoes = body.echo
        self._choices: list[_Choice] = []
        grammars, rules = {}, answer_rules(sampling)
        if sampling.json_schema:  # the rules hold it now, and each prompt's options would have their own copy
            sampling = replace(sampling, json_schema={})
        for prompt in prompts:
            if isinstance(prompt, list):  # so that millions of ids are refused before each is looked at
                check_prompt(prompt, self._model.vocab_size, self._context)
            tokens = self._tokenizer.encode(prompt, self._context)
            check_prompt(tokens, self._model.vocab_size, self._context)
            if (thinking := find_thinking(self._tokenizer, tokens, chat=False)) not in grammars:
                grammars[thinking] = self._compile(rules, thinking)
            self._add_samples(tokens, sampling, replace(extras, grammar=grammars[thinking]))
            text = prompt if isinstance(prompt, str) else self._tokenizer.decode(tokens, keep_special=True)
            # The tokens may spell more than the text: a start token, or a space in front.
            start = (
                len(text) - sum(map(self._characters, tokens)) if body.echo and body.logprobs is not None else len(text)
            )
            self._choices += [_Choice(text if body.echo else None, start) for _ in range(body.n)]

    def _read(self, index: int, chunk: Chunk) -> list[Json]:
        choice, request = self._choices[index], self.requests[index]
        text, scores = ("", []) if self._silent else (chunk.text, [chunk.logprob])
        tokens = [chunk.token_id] * len(scores)
        if choice.echo is not None:
            text, choice.echo = choice.echo + text, None
            tokens, scores = request.tokens[: request.prompt_length] + tokens, [None, *request.prompt_logprobs, *scores]
        reason = chunk.output and ("length" if self._silent else chunk.output.finish_reason)
        logprobs = chunk.logprob and self._logprobs(choice, tokens, scores)
        choice.parts.append({"text": text, "logprobs": logprobs, "finish_reason": reason})
        return [dict(choice.parts[-1])] if text or logprobs or reason else []

    def _whole_choice(self, index: int) -> Json:
        parts = self._choices[index].parts
        logprobs = parts[0]["logprobs"]
        return {
            "text": "".join(part["text"] for part in parts),
            "logprobs": logprobs and {key: [x for part in parts for x in part["logprobs"][key]] for key in logprobs},
            "finish_reason": parts[-1]["finish_reason"],
        }

    def _prompt_entries(self, request: Request) -> int:
        echoed = request.prompt_length // _ECHOED_TOKENS_PER_ENTRY if self._echoes else 0
        return echoed + len(request.prompt_logprobs) * self._entries_per_token

    def _said(self, request: Request) -> int:
        return 0 if self._silent else request.generated

    def _logprobs(self, choice: _Choice, tokens: Sequence[int], scores: Sequence[Logprob | None]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(max(0, choice.offset))
            choice.offset += self._characters(token)
        tops = [
            score and {self._spell(each.token_id): finite(each.logprob) for each in (*score.top, score)}
            for score in scores
        ]
        return {
            "tokens": list(map(self._spell, tokens)),
            "token_logprobs": [score and finite(score.logprob) for score in scores],
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _characters(self, token: int) -> int:
        """That begin in the token."""
        return sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))

    def _spell(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _as_list(prompt: Any, samples: int) -> list[str | list[int]]:
    def is_one(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and set(map(type, item)) <= {int})

    if is_one(prompt):
        return [prompt]
    if isinstance(prompt, list) and isinstance(prompt[0], str | list) and len(prompt) * samples > limits.CHOICES:
        raise ApiError(f"the prompts times n come to more than {limits.CHOICES}: send fewer at once", "prompt")
    if isinstance(prompt, list) and all(map(is_one, prompt)):
        return prompt
    raise ApiError("prompt must be a string or a list of token ids, or a list of either", "prompt")
