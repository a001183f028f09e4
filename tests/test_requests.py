"""What ends a request, and what it holds while it waits and once it has ended."""

import gc
import json
import tracemalloc

import pytest
from engines import decoder_of
from serving import dictated_chat
from tiny import END

from forerun import Engine, Sampling

SCHEMA = {"type": "object", "properties": {"a": {"const": "x y"}}, "required": ["a"], "additionalProperties": False}
NEW_LINE = 10
TOOL = {"type": "function", "function": {"name": "go", "parameters": SCHEMA, "strict": True}}
CALL = '<tool_call>\n{"name": "go", "arguments": {"a": "x y"}}\n</tool_call>'


@pytest.mark.parametrize("speculate", ["off", "auto"])
@pytest.mark.parametrize("stop", [{"stop": ["\n", "}"]}, {"stop_token_ids": [NEW_LINE]}])
def test_a_stop_never_cuts_a_schemas_value(target, speculate, stop):
    sampling = Sampling(temperature=0, json_schema=SCHEMA, logit_bias={NEW_LINE: 100}, **stop)
    output = Engine(target, speculate).generate("x", sampling)
    assert output.text.startswith("{\n")
    assert (json.loads(output.text), output.token_ids[-1]) == ({"a": "x y"}, END)


@pytest.mark.parametrize("stop", [{"stop": [" y", "</tool_call>"]}, {"stop_token_ids": [ord("y")]}])
def test_beside_a_strict_tool_a_stop_cuts_text_but_no_call(tiny, stop):
    folder, body = tiny(vocab_size=264, max_position_embeddings=2048), {"tools": [TOOL], **stop}
    (called,) = dictated_chat(folder, CALL, body)[0]["choices"]
    assert called["message"]["tool_calls"][0]["function"] == {"name": "go", "arguments": '{"a": "x y"}'}
    (said,) = dictated_chat(folder, "No yes", body)[0]["choices"]
    assert (said["message"]["content"].strip(), said["finish_reason"]) == ("No", "stop")


def test_a_seed_of_minus_one_is_random(target):
    engine, sampling = Engine(target), Sampling(seed=-1, max_tokens=20, min_tokens=20, temperature=3)
    assert engine.generate("x", sampling).token_ids != engine.generate("x", sampling).token_ids


@pytest.mark.parametrize("options", [{"repetition_penalty": 1.2, "presence_penalty": 1}, {"regex": "[a-z]+"}])
def test_a_waiting_or_finished_request_holds_nothing_of_the_vocabularys_size(tiny, options):
    vocabulary, count = 20_000, 40
    decoder = decoder_of(Engine(tiny(vocab_size=vocabulary, hidden_size=16), "off", threads=1))
    sampling = Sampling(max_tokens=3, **options)
    decoder.complete([decoder.request("warm", sampling)])
    tracemalloc.start()
    try:
        requests = [decoder.request("x", sampling) for _ in range(count)]
        waiting = tracemalloc.get_traced_memory()[0]
        decoder.complete(requests)
        gc.collect()
        finished = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert max(waiting, finished) / count < vocabulary / 2
