import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import END, altered
from tokenizers import Tokenizer, decoders, models

from forerun.engine.text_stream import TextStream
from forerun.models.model import Model


@pytest.fixture(scope="module")
def by_bytes(target):
    return Model(target).tokenizer


@pytest.fixture(scope="module")
def by_pieces(target, tmp_path_factory):
    """Llama 2's kind: a marker for spaces, of which the first is dropped, and bytes for unknown characters."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁one": 256, "▁two": 257}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    folder = altered(target, tmp_path_factory.mktemp("pieces"))
    tokenizer.save(str(folder / "tokenizer.json"))
    return Model(folder).tokenizer


def streamed(tokenizer, prompt, tokens, stops=()):
    stream, pieces = TextStream(tokenizer, prompt, stops), []
    for token in tokens:
        pieces.append(stream.push(token, may_stop=True))
        if stream.stopped:
            break
    return "".join([*pieces, stream.flush()])


@given(st.text(min_size=1), st.binary() | st.text().map(str.encode))
def test_any_bytes_decode_as_they_would_at_once(by_bytes, prompt, data):
    assert streamed(by_bytes, list(prompt.encode()), data) == data.decode(errors="replace")


@given(st.lists(st.sampled_from([" one", " two", "🦊", "世", "é", "\n"]), min_size=1, max_size=30))
def test_spaces_and_fallback_bytes_survive(by_pieces, words):
    tokens = [token for word in words for token in {" one": [256], " two": [257]}.get(word, word.encode())]
    assert streamed(by_pieces, [256], tokens) == "".join(words)


def test_a_bad_byte_does_not_unsay_what_went_before(by_pieces):
    assert streamed(by_pieces, [256], [*"世".encode(), 0xFF, 257]) == "世\ufffd two"


@given(st.text("ab🦊", max_size=30), st.lists(st.text("ab🦊", min_size=1, max_size=4), max_size=3))
def test_text_ends_before_the_first_stop_string_to_be_complete(by_bytes, text, stops):
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert streamed(by_bytes, list(b"ab"), text.encode(), stops) == (text[: min(ends)[1]] if ends else text)


@given(st.lists(st.sampled_from([*"🦊é a".encode(), 0xFF, END, END + 1, 5000]), max_size=40))
def test_special_and_unknown_tokens_leave_no_trace_even_inside_a_character(by_bytes, tokens):
    assert streamed(by_bytes, [97], tokens) == bytes(token for token in tokens if token < END).decode(errors="replace")


def test_a_space_survives_a_long_run_of_fallback_bytes(by_pieces):
    run = "世".encode() * 9
    assert streamed(by_pieces, list(run), [257, *run, 256]) == f" two{run.decode()} one"


class Words:
    """A tokenizer whose tokens have several characters, so that a stop string can begin and end inside them."""

    def __init__(self, words):
        self.words = words

    def token_bytes(self, token):
        return self.words[token].encode()

    def decode(self, tokens, keep_special=False):
        return "".join(self.words[token] for token in tokens)


@given(
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=25),
    st.lists(st.text("abc", min_size=1, max_size=6), max_size=5),
    st.integers(0, 10),
)
def test_each_token_releases_all_that_is_safe_and_no_more(words, stops, min_tokens):
    stream, text, sent = TextStream(Words(words), [], stops), "", ""
    for token, word in enumerate(words):
        sent += stream.push(token, may_stop=token >= min_tokens)
        before, text = len(text), text + word
        ends = range(before + 1, len(text) + 1) if token >= min_tokens else ()
        matches = [(end, end - len(stop)) for end in ends for stop in stops if text[:end].endswith(stop)]
        assert stream.stopped == bool(matches)
        if matches:
            assert sent + stream.flush() == text[: min(matches)[1]]
            return
        undecided = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)]
        assert sent == text[: min(undecided, default=len(text))]
    assert sent + stream.flush() == text


@pytest.mark.parametrize("run", [[0xE4], [0x80], [END], [5000], list("\ufffd".encode())])
def test_a_run_that_gives_no_text_is_not_decoded_again_and_again(by_bytes, monkeypatch, run):
    lengths, usual = [], by_bytes.decode
    monkeypatch.setattr(by_bytes, "decode", lambda tokens, **how: lengths.append(len(tokens)) or usual(tokens, **how))
    streamed(by_bytes, [97], run * 300)
    assert max(lengths) <= 16


def test_many_long_stop_strings_cost_little_more_than_none(by_bytes):
    def seconds(stops):
        start = time.thread_time()
        streamed(by_bytes, [97], (b"a" * 1000 + b"c") * 3, stops)
        return time.thread_time() - start

    stops = [f"{'a' * 1022}{number:02}" for number in range(64)]
    assert seconds(stops) < 4 * seconds([])
