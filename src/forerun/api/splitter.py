"""Splits a reply, as it streams, into thinking, content and tool calls. How the text is cut makes no difference.

The parser is written as if it had the whole text. Each of its methods is a generator, which yields when it needs more,
and `feed` resumes it.
"""

import json
import re
from collections.abc import Collection, Generator, Iterable
from itertools import groupby
from typing import Literal, NamedTuple, TypeVar

from forerun.models.reasoning import Thinking

HERMES_OPENING, HERMES_CLOSING = "<tool_call>", "</tool_call>"
MISTRAL_OPENING, MISTRAL_ARGUMENTS = "[TOOL_CALLS]", "[ARGS]"
LLAMA_OPENING = "<|python_tag|>"
_WHITE_SPACE = " \t\n\r\f\v"

Kind = Literal["reasoning_content", "content", "name", "arguments"]
T = TypeVar("T")
Parsing = Generator[None, None, T]
"""Yields whenever it needs more text."""


class Piece(NamedTuple):
    kind: Kind  # a name begins a call, and the arguments that follow are that call's
    text: str


class Splitter:
    """What only looks like a call stays in the content. The time taken grows no faster than the text."""

    def __init__(self, thinking: Thinking | None, tools: Collection[str] = ()) -> None:
        self.is_thinking = bool(thinking and thinking.begun)
        self._thinking = thinking
        self._tools = tools
        self._text = bytearray()  # in UTF-8: a string would be copied whole for each token
        self._at = 0
        self._ended = False
        self._not_a_call_until = 0  # the end of the last JSON that was read whole in vain
        self._pieces: list[Piece] = []
        self._parser = self._reply()

    def feed(self, text: str, last: bool) -> list[Piece]:
        self._text += _encoded(text)
        self._ended = last
        self._pieces = []
        next(self._parser, None)
        # Arguments stand between any two names, so names are never joined.
        runs = groupby(self._pieces, key=lambda piece: piece.kind)
        return [Piece(kind, "".join(piece.text for piece in run)) for kind, run in runs]

    def _reply(self) -> Parsing[None]:
        if self._thinking:
            yield from self._reasoning(self._thinking)
        if self._tools:  # a reply that is all JSON may be a call without tags
            yield from self._calls()
        openings = (HERMES_OPENING, MISTRAL_OPENING, LLAMA_OPENING) if self._tools else ()
        while found := (yield from self._until(openings, "content")):
            new_lines, opening = found
            start = self._at
            self._at += len(opening)
            if not (yield from self._calls()):
                self._emit("content", new_lines + self._between(start, self._at))

    def _reasoning(self, thinking: Thinking) -> Parsing[None]:
        opened = yield from self._take(thinking.opening)
        if not (opened or thinking.begun):
            return
        self.is_thinking = True
        yield from self._skip("\n")
        yield from self._until([thinking.closing], "reasoning_content")
        self.is_thinking = False
        self._at += len(thinking.closing)
        yield from self._skip("\n")

    def _calls(self) -> Parsing[bool]:
        """Hermes and Qwen put one between tags, Mistral lists them, and Llama 3 separates them by semicolons."""
        start = self._at
        listed = yield from self._take("[")
        if not (yield from self._call()):
            self._at = start
            return False
        while True:
            start = self._at
            yield from self._take(",", ";")
            if not (yield from self._call()):
                self._at = start
                break
        if listed:
            yield from self._take("]")
        yield from self._take(HERMES_CLOSING)
        yield from self._skip(" \n")
        return True

    def _call(self) -> Parsing[bool]:
        start = self._at
        if name := (yield from self._take(*(tool + MISTRAL_ARGUMENTS for tool in self._tools))):
            return (yield from self._named(name.removesuffix(MISTRAL_ARGUMENTS)))
        if not (yield from self._take("{")):
            return False
        name = yield from self._usual_head()
        if name and (yield from self._named(name)):
            if (yield from self._take(",", "}")) == ",":  # other keys follow the arguments
                yield from self._container(None, depth=1)
            return True
        self._at = start
        return (yield from self._unusual_call())

    def _usual_head(self) -> Parsing[str | None]:
        """Reads `"name": "TOOL", "arguments":` and returns the tool, so that its arguments can be streamed."""
        if not ((yield from self._take('"name"')) and (yield from self._take(":"))):
            return None
        quoted_name = yield from self._take(*(f'"{tool}"' for tool in self._tools))
        if not quoted_name:
            return None
        for options in ([","], ['"arguments"', '"parameters"'], [":"]):
            if not (yield from self._take(*options)):
                return None
        return quoted_name[1:-1]

    def _named(self, name: str) -> Parsing[bool]:
        if not (yield from self._take("{")):
            return False
        self._emit("name", name)
        self._emit("arguments", "{")
        yield from self._container("arguments", depth=1)
        return True

    def _unusual_call(self) -> Parsing[bool]:
        """One with its keys in another order, or its arguments missing or in a string, is known only when whole."""
        start = self._at
        if start < self._not_a_call_until:  # or each opening in an unclosed object would read all the rest again
            return False
        yield from self._container(None, depth=0)
        self._not_a_call_until = self._at
        try:
            call = json.loads(self._between(start, self._at))
            arguments = call.pop("arguments", call.pop("parameters", {}))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            known = (
                call["name"] in self._tools and isinstance(arguments, dict) and call.keys() <= {"name", "type", "id"}
            )
            written = json.dumps(arguments, ensure_ascii=False)
        except (ValueError, KeyError, TypeError, RecursionError):
            return False
        if known:
            self._emit("name", call["name"])
            self._emit("arguments", written)
        return known

    def _container(self, kind: Kind | None, depth: int) -> Parsing[None]:
        """Reads to the end of a JSON object. One that was never closed ends at a tag."""
        quoted = escaped = done = False
        while not done:
            start = self._at
            while not done and self._at < len(self._text):
                character = chr(self._text[self._at])
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character == "<":
                    done = True
                    break
                else:
                    quoted = character == '"'
                    if character in "{[":
                        depth += 1
                    elif character in "}]":
                        depth -= 1
                        done = depth == 0
                self._at += 1
            if kind:
                self._emit(kind, self._between(start, self._at))
            done = done or self._ended
            if not done:
                yield

    def _until(self, markers: Collection[str], kind: Kind) -> Parsing[tuple[str, str] | None]:
        """Emits the text before the first marker, and stops at it. Returns the new lines before it, and the marker."""
        encoded = [_encoded(marker) for marker in markers]
        pattern = re.compile(b"|".join(map(re.escape, encoded)))
        searched = self._at  # only new lines lie between self._at and here
        while True:
            found = pattern.search(self._text, searched) if markers else None
            if not found and (self._ended or not markers):
                end = sure = len(self._text)
            else:
                end = found.start() if found else self._start_of_a_prefix(encoded, searched)
                kept = len(self._text[searched:end].rstrip(b"\n"))
                sure = searched + kept if kept else self._at
            self._emit(kind, self._between(self._at, sure))
            if found:
                self._at = end
                return self._between(sure, end), self._between(end, found.end())
            self._at = sure
            if self._ended:
                return None
            searched = end
            yield

    def _start_of_a_prefix(self, markers: Iterable[bytes], earliest: int) -> int:
        """Where the ending starts that may yet become a marker."""
        size = len(self._text)
        starts = (
            at
            for marker in markers
            for at in range(max(earliest, size - len(marker)), size)
            if marker.startswith(self._text[at:])
        )
        return min(starts, default=size)

    def _take(self, *options: str) -> Parsing[str | None]:
        """Moves past white space and one of the options, or else stays. No option may be a prefix of another."""
        start = yield from self._end_of_run(_WHITE_SPACE)
        encoded = {_encoded(option): option for option in options}
        longest = max(map(len, encoded))
        while True:
            rest = self._text[start : start + longest]
            for data, option in encoded.items():
                if rest.startswith(data):
                    self._at = start + len(data)
                    return option
            if self._ended or not any(data.startswith(rest) for data in encoded):
                return None
            yield

    def _skip(self, characters: str) -> Parsing[None]:
        self._at = yield from self._end_of_run(characters)

    def _end_of_run(self, characters: str) -> Parsing[int]:
        other = re.compile(f"[^{characters}]".encode())
        searched = self._at
        while not (found := other.search(self._text, searched)) and not self._ended:
            searched = len(self._text)
            yield
        return found.start() if found else len(self._text)

    def _between(self, start: int, end: int) -> str:
        return self._text[start:end].decode(errors="surrogatepass")

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
