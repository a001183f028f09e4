"""A GGUF file's tokenizer, against llama.cpp's rules."""

from contextlib import suppress
from unittest.mock import patch

import gguf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import END, byte_tokenizer
from tiny_gguf import write_gguf

from forerun import ForerunError
from forerun.models.gguf import header, lazy_codec
from forerun.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from forerun.models.gguf.vocabulary import build_tokenizer
from forerun.models.model import Model
from forerun.models.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
BYTES = [byte_tokenizer().id_to_token(byte) for byte in range(256)]
HELLO = [{"role": "user", "content": "Hi"}]
START = 257


def prefixed_keys(fields):
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def built(fields, template=None):
    codec, settings, ends = build_tokenizer({**prefixed_keys(fields), "tokenizer.chat_template": template})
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
        (dict.fromkeys(["<|end|>", "<|call|>", "<|return|>"], CONTROL), {"eot_token_id": 256}, {257, 258}),
        ({"</s>": NORMAL, "<|im_end|>": CONTROL}, {"eos_token_id": 256}, {256, 257}),
        (
            dict.fromkeys(["<|user|>", "<|observation|>"], CONTROL),
            {"eot_token_id": 256, "eom_token_id": 257},
            {256, 257},
        ),
        (dict.fromkeys(["<a>", "<b>", "<c>"], CONTROL), {"eot_token_id": 256, "eos_token_ids": [258]}, {256, 258}),
    ],
)
def test_which_tokens_end_an_answer(extra, fields, expected):
    assert built(byte_level(extra, **fields))[1] == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"new_rule": True}, "tokenizer.ggml.new_rule is not supported"),
        ({"pre": "superbpe"}, "pre-tokenizer 'superbpe' is not supported"),
        ({"model": "rwkv"}, "kind 'rwkv' is not supported"),
        ({"merges": [1]}, "merges has the wrong type"),
        ({"eot_token_id": -1}, "eot_token_id is -1"),
        ({"merges": ["a b"]}, "merge of 'a' and 'b'"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(fields, cause):
    with pytest.raises(ForerunError, match=cause):
        built(byte_level({}, **fields))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("default", "a|+=|b| |123|4"),
        ("falcon", "a|`|b| |123|4|'|s"),
        ("mpt", "It|'s|'|S| 1234|!?|\n"),
        ("refact", "It|'s| |1|2"),
        ("dbrx", "It|'S| camelCase| |123|4|!\n"),
        ("glm4", "It|'S| camelCase| |123|4|!\n"),
        ("lfm2", "(a|  | b|\n\n|123|4"),
        ("qwen2", "q|\u0301x| |1|2"),
        ("qwen35", "e\u0301x| !\n\n|1|2"),
        ("gpt-4o", "It's| camel|Case| |123|4|!\n/"),
        ("inkling2", "It's| camel|Case| |123|4|!\n/"),
        ("tekken", "It|'s| camel|Case| |1|2"),
        ("tiny_aya", "a| |1|234|567| |12| |123"),
        ("kimi-k2", "It's|中文|a|Case|!\n|/"),
        ("seed-coder", "a|!|\n|1|2"),
        ("laguna", "a|!|\n\n|1|2"),
        ("minicpm5", "a|  |123|4"),
        ("bloom", "a-1| b|, (|c"),
        ("viking", "a-|1|2| b"),
        ("deepseek-llm", "Éé|ა| b|!?|1234|  |\n|中文"),
        ("deepseek-coder", "a|中|!?|1|2|\n|\n"),
        ("deepseek-v3", "a|.b|123|4|中文| +!\n"),
    ],
)
def test_how_a_pre_tokenizer_cuts_words(name, words):
    text = words.replace("|", "")
    codec, _, _ = build_tokenizer(prefixed_keys(byte_level({}, pre=name)))
    cuts = codec.whole().pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in cuts] == words.split("|")


def test_every_pre_tokenizer_keeps_the_whole_text():
    text = "It's 12345 中文,  camelCase!\r\n\t🙂 "
    for name in PRE_TOKENIZERS:
        assert built(byte_level({}, pre=name))[0].encode(text) == list(text.encode()), name


def test_a_file_without_a_pre_tokenizer_gets_the_default_and_a_warning(caplog):
    fields = byte_level({"12": NORMAL, "34": NORMAL}, merges=["3 4", "1 2"])
    del fields["pre"]
    assert built(fields)[0].encode("1234") == [256, *b"34"]
    assert "names no pre-tokenizer" in caplog.text


@pytest.mark.parametrize(("name", "is_whole"), [("inkling2", True), ("glm4", True), ("lfm2", True), ("dbrx", False)])
def test_a_word_that_no_merge_makes(name, is_whole):
    tokenizer, _ = built(byte_level({"kwargs": NORMAL}, pre=name))
    assert tokenizer.encode("kwargs") == ([256] if is_whole else list(b"kwargs"))


def test_an_added_token_is_decoded_as_plain_text():
    tokenizer, _ = built(byte_level({"<é>": USER_DEFINED}))
    assert tokenizer.encode("é<é>") == [*"é".encode(), 256]
    assert tokenizer.decode([*"é".encode(), 256, 999]) == "é<é>"


def test_gemma_4():
    markers = {"<eos>": CONTROL, "<bos>": CONTROL, "<turn|>": CONTROL, "<|tool_response>": USER_DEFINED}
    markers |= {"<|channel>": USER_DEFINED, "</s>": NORMAL, "<0xC3>": BYTE, "<0xA9>": BYTE}
    kinds = markers | dict.fromkeys(["a", "b", "\u2581", "\n", "ab", "\u2581a", "\n\n", "b\n"], NORMAL)
    tokens = list(kinds)
    fields = {"model": "gemma4", "tokens": tokens, "token_type": list(kinds.values()), "bos_token_id": 1}
    tokenizer, ends = built(fields | {"merges": ["b \n", "\u2581 a", "a b", "\n \n"], "add_bos_token": False})
    text = "ab ab\n\né<|channel>"
    encoded = tokenizer.encode(text + "<turn|>")
    expected = ["<bos>", "ab", "\u2581a", "b", "\n\n", "<0xC3>", "<0xA9>", "<|channel>", "<turn|>"]
    assert [tokens[token] for token in encoded] == expected
    assert tokenizer.decode(encoded) == text
    assert {tokens[token] for token in ends} == {"<eos>", "<turn|>", "<|tool_response>"}


def built_lazily(fields):
    """As a large vocabulary is."""
    with patch.object(lazy_codec, "FEWEST_PIECES", 0):
        return build_tokenizer(prefixed_keys(fields))[0]


FRAGMENTS = st.sampled_from(["a", "b", " ", "\n", "é", "e\u0301", "\u0338", "<s>", "<x>", "<x>a"])


@given(
    st.sampled_from([("gpt2", "qwen2"), ("gpt2", "llama-bpe"), ("llama", "default"), ("gemma4", "default")]),
    st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=30),
    st.lists(st.lists(FRAGMENTS, max_size=20).map("".join), max_size=3),
)
def test_a_small_tokenizer_gives_the_whole_ones_ids(kind, joins, texts):
    model, pre = kind
    pieces = [*"ab\u0120\u010a\u00c3\u00a9\u00cc\u00b8"] if model == "gpt2" else [*"ab\u2581\n"]
    merges = []
    for left, right in joins:
        pair = pieces[left % len(pieces)], pieces[right % len(pieces)]
        if len("".join(pair)) <= 8:
            merges.append(" ".join(pair))
            pieces.append("".join(pair))
    kinds = {
        "<unk>": UNKNOWN,
        "<s>": CONTROL,
        "<x>": USER_DEFINED,
        "<x>a": USER_DEFINED,
        "<0xC3>": BYTE,
        "<0xA9>": BYTE,
    }
    fields = {"model": model, "pre": pre, "tokens": [*kinds, *pieces], "merges": merges, "bos_token_id": 1}
    codec = built_lazily(fields | {"token_type": [*kinds.values(), *[NORMAL] * len(pieces)]})
    small = codec.for_texts(texts)
    assert small is not codec.whole()
    assert [small.encode(text).ids for text in texts] == [codec.whole().encode(text).ids for text in texts]


def test_the_whole_tokenizer_is_built_for_a_long_text_or_after_a_few_short_ones():
    codec = built_lazily(byte_level({}))
    assert codec.for_texts(["a " * 2**16]) is codec.whole()
    codec = built_lazily(byte_level({}))
    used = [codec.for_texts(["a"]) for _ in range(lazy_codec.MOST_SMALL_TOKENIZERS + 1)]
    assert used.index(codec.whole()) == lazy_codec.MOST_SMALL_TOKENIZERS


def test_a_damaged_merge_that_is_found_late_gives_our_error():
    tokenizer = Tokenizer("", built_lazily(byte_level({}, merges=["a b"])), {})
    assert tokenizer.encode("ab") == list(b"ab")
    with pytest.raises(ForerunError, match="merge of 'a' and 'b'"):
        tokenizer.warm_up()


STRINGS = st.sampled_from([b"", b"\0", b"a" + bytes(7), b"\1" + bytes(7) + b"a", b"\xc3", b"a" * 255, b"a" * 256])


@given(st.lists(STRINGS | st.text("aé中🙂").map(str.encode), min_size=1), st.integers(1, 600), st.sampled_from([1, 3]))
def test_an_array_of_strings_is_read_as_the_gguf_library_wrote_it(tmp_path_factory, strings, window, few):
    path = tmp_path_factory.getbasetemp() / "strings.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_key_value("first", strings, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING)
    writer.add_string("next", "a")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    with patch.multiple(header, _WINDOW=window, _FEW_STRINGS=few):
        metadata, _ = header.read_gguf(path)
    assert (metadata["first"], metadata["next"]) == ([string.decode(errors="replace") for string in strings], "a")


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
    st.sampled_from(["gpt2", "llama", "gemma4"]),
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
