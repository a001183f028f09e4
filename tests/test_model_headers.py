"""GGUF keys mean what they do to llama.cpp, and any header of a model file gives a value or our own error."""

import json
import shutil
import struct
import time
from contextlib import suppress

import gguf
import numpy as np
import pytest
from families import all_cases
from hypothesis import given
from hypothesis import strategies as st
from test_checkpoints import TOKENS, check_logits, load
from tiny import FAMILIES, chain_logits, of_family, reference
from tiny_gguf import Type, write_gguf

from forerun import ForerunError
from forerun.backends.native.traced_model import TracedModel
from forerun.models.gguf import settings
from forerun.models.gguf.header import read_gguf
from forerun.models.gguf.tensor_names import with_transformers_names
from forerun.models.model import check_causal
from forerun.models.repository import Repository
from forerun.models.safetensors_files import read_checkpoint
from forerun.models.tensor_names import named_by_family, with_native_names
from forerun.models.tensors import Checkpoint
from forerun.nn import families
from forerun.nn.families.llama import COMMON_KEYS, PYTORCH_KEYS
from forerun.nn.layers import Attention


def rewritten(path, change=lambda tensors: tensors, without=()):
    """A copy of a GGUF file, whose tensors are a mapping of names to (data, type) that `change` may alter."""
    reader, copy = gguf.GGUFReader(path), path.with_name("copy.gguf")
    writer = gguf.GGUFWriter(copy, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in ("general.architecture", *without):
            writer.add_key_value(key, field.contents(), field.types[0])
    for name, (data, kind) in change({each.name: (each.data, each.tensor_type) for each in reader.tensors}).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return copy


def fuse_qkv(tensors):
    for name in [name for name in tensors if ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", part)) for part in ("attn_q", "attn_k", "attn_v")]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate([data for data, _ in parts]), parts[0][1]
    return tensors


@pytest.mark.parametrize("name", ["Llama with biases", "Qwen2", "Qwen3"])
def test_fused_queries_keys_and_values_match_transformers(tiny, tmp_path, name):
    folder = of_family(tiny, name)
    check_logits(rewritten(write_gguf(folder, tmp_path / "model.gguf"), fuse_qkv), reference(folder))


def test_fusing_quantised_queries_keys_and_values_changes_no_bit(tiny, tmp_path):
    path = write_gguf(tiny(hidden_size=64, intermediate_size=96), tmp_path / "model.gguf", [Type.Q8_0])
    fused = rewritten(path, fuse_qkv)
    np.testing.assert_array_equal(chain_logits(load(fused), TOKENS), chain_logits(load(path), TOKENS))


@pytest.mark.parametrize(
    ("name", "metadata"),
    [
        ("Gemma 3", {"gemma3.mm.tokens_per_image": 256, "gemma3.vision.block_count": 27}),
        ("Qwen3 with YaRN", {"qwen3.rope.scaling.yarn_attn_factor": 0.878, "qwen3.attention.causal": True}),
        ("Qwen2", {"qwen2.rope.scaling.type": "yarn", "qwen2.rope.scaling.original_context_length": 64}),
        ("Qwen2", {"qwen2.rope.scaling.factor": 0.0, "qwen2.expert_count": 0}),
        ("SmolLM3", {"smollm3.attention.sliding_window": 4, "smollm3.attention.sliding_window_pattern": [True] * 4}),
    ],
)
def test_keys_and_tensors_that_change_nothing_in_llama_cpp_change_nothing(tiny, tmp_path, name, metadata):
    folder, vision = of_family(tiny, name), {"v.post_ln.weight": (np.ones(4, np.float32), Type.F32)}
    path = rewritten(write_gguf(folder, tmp_path / "model.gguf", **metadata), lambda tensors: tensors | vision)
    check_logits(path, reference(folder))


def test_the_older_key_for_linear_scaling_is_applied(tiny, target, tmp_path):
    scaled = tiny(rope=json.dumps({"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}))
    check_logits(write_gguf(target, tmp_path / "model.gguf", **{"llama.rope.scale_linear": 4.0}), reference(scaled))


@pytest.mark.parametrize(
    ("name", "metadata", "cause"),
    [
        ("Qwen3", {"qwen3.attention.causal": False}, "qwen3.attention.causal is not supported"),
        ("Qwen3", {"qwen3.newer_setting": 0}, "qwen3.newer_setting is not supported"),
        ("Phi-3", {"phi3.rope.scaling.attn_factor": 1.2}, "phi3.rope.scaling.attn_factor is not supported"),
        ("Gemma 2", {"gemma2.rope.freq_base_swa": 50.0}, "gemma2.rope.freq_base_swa is not supported"),
        ("Llama 3", {"llama.rope.scaling.factor": 2.0}, "rope_freqs.weight beside a second RoPE scaling"),
    ],
)
def test_a_key_that_is_not_applied_is_refused(tiny, tmp_path, name, metadata, cause):
    with pytest.raises(ForerunError, match=cause):
        load(write_gguf(of_family(tiny, name), tmp_path / "model.gguf", **metadata))


@pytest.mark.parametrize("key", ["gemma3.rope.freq_base", "gemma3.attention.layer_norm_rms_epsilon"])
def test_a_key_without_a_safe_default_is_not_guessed(tiny, tmp_path, key):
    with pytest.raises(ForerunError, match=f"lacks the key {key}"):
        load(rewritten(write_gguf(of_family(tiny, "Gemma 3"), tmp_path / "model.gguf"), without=[key]))


def test_two_tensors_for_one_place_are_refused(target, tmp_path):
    extra = {"blk.0.post_attention_norm.weight": (np.ones(48, np.float32), Type.F32)}
    with pytest.raises(ForerunError, match=r"post_attention_norm\.weight. has no place"):
        load(rewritten(write_gguf(target, tmp_path / "model.gguf"), lambda tensors: tensors | extra))


def gguf_string(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    "header",
    [
        struct.pack("<QQ", 0, 2**60),
        struct.pack("<QQ", 2**60, 0),
        struct.pack("<QQ", 0, 1) + gguf_string(b"strings") + struct.pack("<IIQ", 9, 8, 2**60),
        struct.pack("<QQ", 0, 1) + gguf_string(b"bytes") + struct.pack("<IIQ", 9, 0, 2**26),
        struct.pack("<QQ", 1, 0) + gguf_string(b"tensor") + struct.pack("<I", 2**24),
    ],
    ids=["keys", "tensors", "strings", "bytes", "dimensions"],
)
def test_a_huge_count_in_a_large_file_is_refused_at_once(tmp_path, header):
    with (tmp_path / "model.gguf").open("wb") as file:
        file.write(b"GGUF" + struct.pack("<I", 3) + header)
        file.truncate(2**28)
    start = time.process_time()
    with pytest.raises(ForerunError, match="download it again"):
        read_gguf(tmp_path / "model.gguf")
    assert time.process_time() - start < 0.2


WORDS = ["full_attention", "sliding_attention", "linear", "yarn", "longrope", "llama3", "factors", "none", "gemma3"]
SCALARS = st.one_of(
    st.sampled_from([None, True, False, -1, 0, 1, 2, 3, 12, 0.5, 1.0, 4096, 2**31, 2**64, 1e308, 1e-3]),
    st.sampled_from([*WORDS, *families.FAMILIES]),
    st.floats(),
    st.text(max_size=4),
)
ROPE_KEYS = ["rope_type", "type", "factor", "rope_theta", "original_max_position_embeddings", "partial_rotary_factor"]
ROPE_KEYS += ["short_factor", "attention_factor", "low_freq_factor", "high_freq_factor", "truncate", *WORDS[:2]]
ROPE_KEYS += ["beta_fast", "beta_slow", "mscale", "mscale_all_dim"]
FLAT_VALUES = SCALARS | st.lists(SCALARS, max_size=6)
VALUES = st.recursive(FLAT_VALUES, lambda inner: st.dictionaries(st.sampled_from(ROPE_KEYS), inner), max_leaves=5)
CONFIG_KEYS = {*COMMON_KEYS, *PYTORCH_KEYS, "text_config", "is_causal"}
CONFIG_KEYS |= {key for family in families.FAMILIES.values() for key in family.keys}


@pytest.fixture(scope="module")
def configs(tiny):
    return [json.loads((of_family(tiny, name) / "config.json").read_text()) for name in FAMILIES]


def check_usable(family):
    ropes = [attention.rope for attention in family.decoder().find(Attention) if attention.rope]
    assert all(np.isfinite([*rope.frequencies, rope.scale]).all() for rope in ropes)
    assert min(family.context(), family.layers, family.head_dim) >= 1


@given(
    index=st.integers(0, len(FAMILIES) - 1),
    changes=st.dictionaries(st.sampled_from(sorted(CONFIG_KEYS)), VALUES, max_size=2),
    rope_changes=st.dictionaries(st.sampled_from(ROPE_KEYS), VALUES, max_size=2),
)
def test_any_config_gives_a_shape_or_our_error(configs, index, changes, rope_changes):
    config = configs[index] | {"rope_parameters": configs[index]["rope_parameters"] | rope_changes} | changes
    with suppress(ForerunError):
        check_causal(config)
        check_usable(families.from_model_config(config))


@pytest.fixture(scope="module")
def gguf_files(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    names = ["Llama 3", "Qwen3 with YaRN", "Phi-3 with LongRoPE", "Gemma 2", "Gemma 3"]
    return [write_gguf(of_family(tiny, name), folder / f"{index}.gguf") for index, name in enumerate(names)]


def open_gguf(metadata, tensors):
    family = settings.family_from_header(metadata, tensors)
    check_usable(family)
    named = with_transformers_names(named_by_family(tensors, family), family, family.decoder())
    TracedModel(family.decoder(), Checkpoint("model", [], named, is_gguf=True))


GGUF_KEYS = sorted(
    {*settings._SETTINGS, *settings._ROPE_SETTINGS, *settings._OTHER_APPLIED, *settings._OFF, "rope.freq_base_swa"}
)


@given(
    index=st.integers(0, 4),
    changes=st.dictionaries(st.sampled_from(GGUF_KEYS), FLAT_VALUES, max_size=2),
    swaps=st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), max_size=1),
)
def test_any_gguf_metadata_gives_a_model_or_our_error(gguf_files, index, changes, swaps):
    metadata, tensors = read_gguf(gguf_files[index])
    metadata |= {f"{metadata['general.architecture']}.{key}": value for key, value in changes.items()}
    names = list(tensors)
    tensors |= {names[place]: tensors[names[other]] for place, other in swaps}
    with suppress(ForerunError):
        open_gguf(metadata, tensors)


CASES = all_cases()


@pytest.fixture(scope="module")
def case_headers(tmp_path_factory):
    """For each case in families/ that has a GGUF file, its config and that file's metadata and tensors."""
    headers = {}
    for name, case in CASES.items():
        if case.to_gguf:
            folder = tmp_path_factory.mktemp("case")
            case.write(folder)
            headers[name] = case.config().to_dict(), *read_gguf(case.write_gguf(folder, folder / "model.gguf"))
    return headers


@given(data=st.data())
def test_any_value_in_a_cases_config_or_metadata_gives_a_model_or_our_error(case_headers, data):
    config, metadata, tensors = case_headers[data.draw(st.sampled_from(sorted(case_headers)))]
    open_gguf(metadata, tensors)
    with suppress(ForerunError):
        changes = data.draw(st.dictionaries(st.sampled_from(sorted(config)), VALUES, min_size=1, max_size=2))
        check_usable(families.from_model_config(config | changes))
    keys = [key for key in metadata if key.startswith(f"{metadata['general.architecture']}.")]
    with suppress(ForerunError):
        changes = data.draw(st.dictionaries(st.sampled_from(keys), FLAT_VALUES, min_size=1, max_size=2))
        open_gguf(metadata | changes, tensors)


def test_more_layers_than_tensors_are_refused_before_any_is_built(case_headers):
    _, metadata, tensors = case_headers["Granite MoE"]
    with pytest.raises(ForerunError, match="block_count is 4096"):
        settings.family_from_header(metadata | {"granitemoe.block_count": 4096}, tensors)


def damaged(data, header_size, edits):
    data = bytearray(data)
    for place, replacement in edits:
        start = int(place * header_size)
        data[start : start + len(replacement)] = replacement
    return data


EDITS = st.lists(
    st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\0" * 64])),
    min_size=1,
    max_size=3,
)


@given(index=st.integers(0, 4), edits=EDITS)
def test_any_gguf_header_gives_a_model_or_our_error(gguf_files, index, edits):
    path = gguf_files[index].with_name("damaged.gguf")
    header_size = min(tensor.offset for tensor in read_gguf(gguf_files[index])[1].values())
    path.write_bytes(damaged(gguf_files[index].read_bytes(), header_size, edits))
    with suppress(ForerunError):
        open_gguf(*read_gguf(path))


@pytest.fixture(scope="module")
def scratch(target, tmp_path_factory):
    """The target, with an index for its one file of weights."""
    folder = shutil.copytree(target, tmp_path_factory.mktemp("safetensors") / "model")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    return folder


def open_safetensors(folder, data, index):
    (folder / "a.safetensors").write_bytes(data)
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    config = families.from_model_config(json.loads((folder / "config.json").read_text()))
    return TracedModel(config.decoder(), with_native_names(read_checkpoint(Repository(folder)), tied=True)).stacks


def split_safetensors(target):
    data = (target / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    return data[:end], data[end:]


INDEX = {"weight_map": {"lm_head.weight": "a.safetensors"}}
ENTRY_VALUES = st.sampled_from(["I32", "F8_E4M3", "F16", [258, 48], [48, 258], [258 * 48], [258, 48, 1], [0, 0], []])


@given(
    place=st.integers(0, 3),
    name=st.sampled_from([None, None, "embed_tokens.weight", "lm_head.weight", "__metadata__", "\n"]),
    changes=st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), ENTRY_VALUES | VALUES, max_size=2),
    edits=st.just([]) | EDITS,
)
def test_any_safetensors_header_gives_a_model_or_our_error(target, scratch, place, name, changes, edits):
    start, weights = split_safetensors(target)
    header = json.loads(start[8:])
    chosen = list(header)[place]
    header[name or chosen] = header.pop(chosen) | changes
    encoded = json.dumps(header).encode()
    with suppress(ForerunError):
        data = damaged(len(encoded).to_bytes(8, "little") + encoded + weights, 8 + len(encoded), edits)
        assert "model.embed_tokens.weight" in open_safetensors(scratch, data, INDEX)


FILE_NAMES = st.sampled_from(["a", "b", "../a", "/a", "\0", "\ud800", "x" * 300, ""]).map("{}.safetensors".format)


@given(index=VALUES | st.fixed_dictionaries({"weight_map": VALUES | st.dictionaries(st.text(), FILE_NAMES | VALUES)}))
def test_any_index_gives_a_model_or_our_error(target, scratch, index):
    with suppress(ForerunError):
        assert "model.embed_tokens.weight" in open_safetensors(scratch, b"".join(split_safetensors(target)), index)


def test_the_property_tests_start_from_models_that_load(target, scratch, configs, gguf_files):
    assert "lm_head.weight" in open_safetensors(scratch, b"".join(split_safetensors(target)), INDEX)
    for config in configs:
        check_usable(families.from_model_config(config))
    for path in gguf_files:
        open_gguf(*read_gguf(path))
