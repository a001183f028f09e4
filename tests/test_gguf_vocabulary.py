"""A GGUF file's tokenizer, against llama.cpp's rules."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import END, byte_tokenizer
from tiny_gguf import write_gguf

from forerun import ForerunError
from forerun.models.gguf.vocabulary import build_tokenizer
from forerun.models.model import Model
from forerun.models.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
BYTES = [byte_tokenizer().id_to_token(byte) for byte in range(256)]
HELLO = [{"role": "user", "content": "Hi"}]
START = 257


def built(fields, template=None):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    codec, settings, ends = build_tokenizer({**metadata, "tokenizer.chat_template": template})
    return Tokenizer("", codec, settings), set(ends)


def byte_level(extra, **fields):
    kinds = [NORMAL] * 256 + list(extra.values())
    return {"model": "gpt2", "pre": "gpt-2", "tokens": [*BYTES, *extra], "token_type": kinds, **fields}


@pytest.mark.parametrize("kind", [NORMAL, CONTROL])
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_chat_and_a_raw_prompt_get_one_start_token(opening, kind):
    fields = byte_level({"</s>": CONTROL, "<s>": kind}, bos_token_id=START, add_bos_token=True)
    tokenizer, _ = built(fields, opening + "{{ messages[0].content }}")
    assert tokenizer.encode(HELLO) == tokenizer.encode("Hi") == tokenizer.encode("<s>Hi") == [START, *b"Hi"]
    assert built(fields | {"add_bos_token": False}, "{{ messages[0].content }}")[0].encode(HELLO) == list(b"Hi")


def test_a_file_gives_its_start_and_end_tokens(target, tmp_path):
    metadata = {"bos_token_id": START, "add_bos_token": True, "add_eos_token": True}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    metadata["tokenizer.chat_template"] = "{{ messages[0].content }}"
    tokenizer = Model(write_gguf(target, tmp_path / "model.gguf", **metadata)).tokenizer
    assert tokenizer.encode(HELLO) == [START, *b"Hi"]
    assert tokenizer.encode("Hi") == [START, *b"Hi", END]


@pytest.mark.parametrize("kind", [NORMAL, CONTROL, USER_DEFINED])
@pytest.mark.parametrize(
    "text", ["<|eot_id|>", "</s>", "<EOT>", "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|file_sep|>", "<|end|>"]
)
def test_an_end_token_is_known_by_its_text(text, kind):
    tokenizer, ends = built(byte_level({text: kind}))
    assert (tokenizer.encode(text), ends, tokenizer.decode([256])) == ([256], {256}, "")


@pytest.mark.parametrize(
    ("extra", "fields", "expected"),
    [
        ({"</s>": NORMAL, "<|im_end|>": CONTROL}, {}, {257}),
        ({"</s>": CONTROL, "<|im_end|>": CONTROL}, {}, {256, 257}),
        (dict.fromkeys(["<|end|>", "<|call|>", "<|return|>"], CONTROL), {}, {257, 258}),
        (dict.fromkeys(["<a>", "<b>", "<c>"], CONTROL), {"eot_token_id": 256, "eos_token_ids": [258]}, {256, 258}),
    ],
)
def test_which_tokens_end_an_answer(extra, fields, expected):
    assert built(byte_level(extra, **fields))[1] == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"new_rule": True}, "tokenizer.ggml.new_rule is not supported"),
        ({"eot_token_id": -1}, "eot_token_id is -1"),
        ({"merges": ["a b"]}, "merge of 'a' and 'b'"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(fields, cause):
    with pytest.raises(ForerunError, match=cause):
        built(byte_level({}, **fields))


def join_best_neighbours(text, scores):
    """SentencePiece's algorithm, as llama.cpp has it."""
    symbols = list(text)
    while pairs := [at for at in range(len(symbols) - 1) if symbols[at] + symbols[at + 1] in scores]:
        best = max(pairs, key=lambda at: scores[symbols[at] + symbols[at + 1]])
        symbols[best : best + 2] = [symbols[best] + symbols[best + 1]]
    return symbols


@given(st.lists(st.text("ab\u2581", min_size=2, max_size=4), unique=True), st.text("ab é", min_size=1), st.booleans())
def test_any_sentencepiece_vocabulary_joins_the_best_neighbours(longer, text, prefixed):
    pieces = [*longer, *"ab\u2581"]
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    scores = [-float(token) for token in range(len(tokens))]
    kinds = [UNKNOWN, CONTROL, CONTROL, BYTE, BYTE] + [NORMAL] * len(pieces)
    fields = {"model": "llama", "tokens": tokens, "scores": scores, "token_type": kinds, "add_space_prefix": prefixed}
    tokenizer, ends = built(fields)
    symbols = join_best_neighbours(
        (" " * prefixed + text).replace(" ", "\u2581"), dict(zip(tokens, scores, strict=True))
    )
    expected = [token for symbol in symbols for token in ([3, 4] if symbol == "é" else [tokens.index(symbol)])]
    assert (tokenizer.encode(text), ends) == ([1, *expected], {2})
    assert tokenizer.decode(expected) == text


PIECES = st.sampled_from(["a", "b", "ab", "a b", "é", "\u2581", "", "<s>", "</s>", "<|end|>", "<PAD>", "<0x61>"])
VALUES = st.integers(-1, 9) | st.booleans() | st.floats() | PIECES
KEYS = ["token_type", "scores", "merges", "add_bos_token", "add_eos_token", "add_space_prefix", "eos_token_ids", "pre"]
KEYS += ["tokens", "bos_token_id", "eos_token_id", "eot_token_id", "fim_pad_token_id"]


@given(
    st.sampled_from(["gpt2", "llama"]),
    st.lists(st.tuples(PIECES, st.integers(0, 7)), max_size=9),
    st.dictionaries(st.sampled_from(KEYS), VALUES | st.lists(VALUES, max_size=9) | st.lists(PIECES), max_size=3),
    st.lists(PIECES).map("".join),
)
def test_any_vocabulary_gives_its_own_ids_or_our_error(model, entries, changes, text):
    fields = {"model": model, "pre": "llama-bpe", "tokens": [piece for piece, _ in entries]}
    fields |= {"token_type": [kind for _, kind in entries], **changes}
    with suppress(ForerunError):
        tokenizer, ends = built(fields, "<s>{{ messages[0].content }}")
        tokens = [*ends, *tokenizer.encode(text), *tokenizer.encode([{"role": "user", "content": text}])]
        assert set(tokens) <= set(range(len(fields["tokens"])))
        assert isinstance(tokenizer.decode(tokens), str)
