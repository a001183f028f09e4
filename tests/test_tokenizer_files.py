"""The files beside tokenizer.json, against transformers."""

import json
import string
from pathlib import Path

import pytest
import tokenizers
import transformers
from tiny import TEMPLATE, byte_tokenizer
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from forerun import ForerunError
from forerun.models.repository import Repository
from forerun.models.tokenizer import read_tokenizer

HELLO = [{"role": "user", "content": "Hi"}]
TEXTS = ["<think>a", "a <think> b</s>a b", " a  b <s> b", "a</s> b<x>", "A É"]
THINK = {"content": "<think>", "special": False, "normalized": False}


def written(codec, settings, model_type="llama", files=()):
    folder = Path("model")
    contents = {"tokenizer_config.json": settings, "config.json": {"model_type": model_type}, **dict(files)}
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    codec.save(str(folder / "tokenizer.json"))
    return read_tokenizer(Repository(folder))


def assert_as_in_transformers(ours):
    theirs = transformers.AutoTokenizer.from_pretrained("model")
    for text in TEXTS:
        tokens = theirs.encode(text)
        assert ours.encode(text) == tokens
        assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)


def old_sentencepiece():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"\u2581ab", "\u2581a", "\u2581b"]
    merges = [("\u2581", "a"), ("\u2581", "b")]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    codec = tokenizers.Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    codec.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    codec.decoder = decoders.Sequence(steps)
    codec.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    codec.add_special_tokens(pieces[:3])
    return codec


@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": {"258": THINK}}, {}),
        ({"added_tokens_decoder": {"259": {"content": "<x>", "special": True}, "258": THINK | {"lstrip": True}}}, {}),
        ({"added_tokens_decoder": {"256": {"content": "</s>", "special": True, "rstrip": True}}}, {}),
        ({"added_tokens_decoder": {"258": THINK}, "eos_token": "<think>"}, {}),
        ({"pad_token": "<x>", "additional_special_tokens": ["<think>"]}, {}),
        ({"extra_special_tokens": {"think_token": "<think>"}}, {}),
        ({}, {"added_tokens.json": {"<think>": 258}}),
        ({"eos_token": "</s>"}, {"special_tokens_map.json": {"eos_token": "<x>"}}),
        ({"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "add_eos_token": True}, {}),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {}),
        ({"add_prefix_space": True}, {}),
    ],
)
def test_settings_give_transformers_ids(settings, files):
    assert_as_in_transformers(written(byte_tokenizer(), settings, files=files))


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3"])
@pytest.mark.parametrize(
    "options", [{"legacy": False}, {"legacy": True}, {}, {"add_prefix_space": False}, {"add_bos_token": False}]
)
def test_an_old_sentencepiece_file_gives_transformers_ids(model_type, options):
    assert_as_in_transformers(
        written(old_sentencepiece(), {"tokenizer_class": "LlamaTokenizer", **options}, model_type)
    )


@pytest.mark.parametrize("options", [{}, {"legacy": True}])
def test_code_llamas_old_file_gives_transformers_ids(options):
    assert_as_in_transformers(written(old_sentencepiece(), {"tokenizer_class": "CodeLlamaTokenizer", **options}))


def test_flan_t5s_file_makes_no_token_of_a_last_space():
    pieces = ["<pad>", "</s>", "<unk>", "\u2581", "\u2581a", "\u2581b"]
    codec = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    codec.pre_tokenizer = pre_tokenizers.Metaspace()
    codec.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    ours = written(codec, {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}, "t5")
    theirs = transformers.AutoTokenizer.from_pretrained("model")
    assert ours.encode("a b ") == theirs.encode("a b ") == [4, 5, 1]


def test_berts_options_give_transformers_ids():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_letters]
    codec = tokenizers.Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}))
    codec.normalizer = normalizers.BertNormalizer(lowercase=False)
    codec.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    ours = written(codec, {"tokenizer_class": "BertTokenizer", "do_lower_case": True}, "bert")
    theirs = transformers.AutoTokenizer.from_pretrained("model")
    assert ours.encode("A É") == theirs.encode("A É", add_special_tokens=False) == [5, 9]


def test_mistrals_corrected_pattern_is_used_when_asked_for():
    codec = tokenizers.Tokenizer(models.BPE({"a": 0, "B": 1, "aB": 2}, [("a", "B")]))
    codec.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "isolated")])
    assert written(codec, {}, "mistral").encode("aB") == [2]
    assert written(codec, {"fix_mistral_regex": True}, "mistral").encode("aB") == [0, 1]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"split_special_tokens": True}, "split_special_tokens is not supported"),
        ({"added_tokens_decoder": {"300": THINK}}, "'<think>' has the id 300"),
        ({"added_tokens_decoder": {"x": THINK}}, "damaged"),
        ({"added_tokens_decoder": {"258": 7}}, "damaged"),
        ({"additional_special_tokens": [7]}, "damaged"),
    ],
)
def test_settings_that_cannot_be_applied_are_refused(settings, cause):
    with pytest.raises(ForerunError, match=cause):
        written(byte_tokenizer(), settings)


def test_a_token_from_the_settings_leaves_the_digest_that_stored_files_hold():
    before = written(byte_tokenizer(), {}).digest
    assert written(byte_tokenizer(), {"added_tokens_decoder": {"258": THINK}}).digest == before


def test_a_raw_prompt_gets_one_start_token_and_a_chat_only_its_templates():
    tokenizer = written(old_sentencepiece(), {"chat_template": "{{ messages | length }}"})
    assert tokenizer.encode("<s>a") == tokenizer.encode("a") == [1, 262]
    assert tokenizer.encode("<s><s>a") == [1, 1, 262]
    assert 1 not in tokenizer.encode(HELLO)


def test_an_added_run_of_spaces_is_spelt_as_it_is_decoded():
    spaces, byte_level = old_sentencepiece(), byte_tokenizer()
    for codec, text in ((spaces, "  "), (byte_level, "\u2581\u2581")):
        codec.add_tokens([AddedToken("\u2581\u2581", normalized=False)])
        assert written(codec, {}).token_bytes(codec.token_to_id("\u2581\u2581")).decode() == text


def test_the_template_for_tools_has_its_own_file():
    for_tools = "{{ tools }}{{ messages }}"
    files = {"chat_template.jinja": TEMPLATE, "additional_chat_templates/tool_use.jinja": for_tools}
    tokenizer = written(byte_tokenizer(), {"chat_template": "old"}, files=files)
    assert (tokenizer.chat_template.source, tokenizer.tool_template.source) == (TEMPLATE, for_tools)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS pointer.*download it again"),
        ("<html>Not found</html>", "leaves out the messages: download it again"),
    ],
)
def test_a_template_whose_download_failed_is_refused(source, cause):
    with pytest.raises(ForerunError, match=cause):
        written(byte_tokenizer(), {}, files={"chat_template.jinja": source}).encode(HELLO)
