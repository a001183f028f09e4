"""The splitter of thinking, content and tool calls, on any text."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forerun.api.splitter import Splitter
from forerun.models.control_tokens import ANSWER_MARKERS
from forerun.models.reasoning import Thinking

TOOLS = ["go", "gö_far"]
FRAGMENTS = [*sorted(ANSWER_MARKERS), *TOOLS, *'{}[]":,;\\<\n ', '"name"', '"go"', '"arguments"', "<tool_", "</th"]
FRAGMENTS += ['{"name": "go", "arguments": {', '{"arguments": {}, "name": "go"}', '{"name": "gö_far"', "go[ARGS]{"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=2), max_size=25).map("".join)
THINKING = st.none() | st.builds(Thinking, st.just("<think>"), st.just("</think>"), st.booleans())
JSON = st.recursive(st.none() | st.integers() | TEXTS, lambda inner: st.lists(inner, max_size=3), max_leaves=4)


def split(chunks, thinking=None, tools=TOOLS):
    splitter, merged = Splitter(thinking, tools), []
    for number, chunk in enumerate(chunks, 1):
        for kind, text in splitter.feed(chunk, number == len(chunks)):
            if not merged or merged[-1][0] != kind:
                merged.append((kind, []))
            merged[-1][1].append(text)
    return [(kind, "".join(texts)) for kind, texts in merged]


@given(TEXTS, THINKING, st.sampled_from([TOOLS, []]), st.data())
def test_any_text_cut_anywhere_gives_the_same_pieces(text, thinking, tools, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    chunks = [text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True)]
    pieces = split([text], thinking, tools)
    assert split(chunks, thinking, tools) == split([*text, ""], thinking, tools) == pieces
    kinds = [kind for kind, _ in pieces]
    assert [at + 1 for at, kind in enumerate(kinds) if kind == "name"] == [
        at for at, kind in enumerate(kinds) if kind == "arguments"
    ]
    if thinking is None and "name" not in kinds:
        assert "".join(content for _, content in pieces) == text


@given(st.sampled_from(TOOLS), st.dictionaries(TEXTS, JSON, max_size=3), st.booleans())
def test_any_arguments_come_back_whole(name, arguments, name_first):
    call = {"name": name, "arguments": arguments} if name_first else {"arguments": arguments, "name": name}
    text = f"Yes.\n<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>"
    expected = [("content", "Yes."), ("name", name), ("arguments", json.dumps(arguments, ensure_ascii=False))]
    assert split([*text, ""]) == expected


@pytest.mark.parametrize(
    ("opening", "repeated", "streamed"),
    [
        ("", " " * 100, True),
        ("a", "\n" * 100, True),
        ("<think>", "\n" * 100, True),
        ("", "prose " * 50, True),
        ("", "[TOOL_CALLS]{", False),
        ('<tool_call>{"', '<tool_call>{\\"', False),
        ("", "<tool_call>" + "a" * 500, False),
    ],
    ids=range(7),
)
def test_time_grows_no_faster_than_the_text(opening, repeated, streamed):
    def seconds(count):
        chunks = [opening, *[repeated] * count]
        started = time.thread_time()
        split(chunks if streamed else ["".join(chunks)], Thinking("<think>", "</think>", False))
        return time.thread_time() - started

    # Sixteen times the text would take 256 times as long. The constant allows for a coarse clock.
    assert seconds(4000) < 48 * seconds(250) + 0.03
