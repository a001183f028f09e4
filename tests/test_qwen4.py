"""Qwen4's index over long texts, and its n-gram table on disk. test_family_cases.py has the rest."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
from engines import load_target
from families.qwen4 import CASES
from safetensors.numpy import load_file, save_file
from tiny import END, chain_logits, reference_logits
from tiny_gguf import Type, quantised

from forerun import ForerunError
from forerun.backends.base import Cache, Rows
from forerun.backends.native.ngrams import NgramReader
from forerun.backends.native.traced_model import TracedModel
from forerun.models.model import Model
from forerun.models.tensors import Checkpoint, Tensor
from forerun.nn.families import from_model_config
from forerun.nn.ops import NgramHash, NgramTable

DENSE, MOE = CASES
NGRAMS = "model.layers.2.ple.ple_embedding"
TOKENS = np.random.default_rng(1).integers(0, END, 1100).tolist()
TABLE = NgramTable("ngrams", 3, 1, 64, END, NgramHash((2**45 + 1, 2**44 + 7, 2**43 + 3), (101, 103), (0, 101)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen4")
    MOE.write(folder)
    return folder


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_a_text_with_more_groups_than_one_task_scores_follows_transformers(tmp_path):
    shape = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "num_attention_heads": 18}
    model = DENSE.write(tmp_path, **shape, num_key_value_heads=1, indexer_compress_ratio=2, indexer_budget=70)
    logits = chain_logits(load_target(tmp_path, weights="f32", threads=2), TOKENS)
    np.testing.assert_allclose(logits, reference_logits(model, TOKENS), atol=2e-3)


def test_of_groups_with_equal_scores_the_earliest_are_seen(tmp_path):
    DENSE.write(tmp_path, num_hidden_layers=1, layer_types=["full_attention"])
    edit_tensors(tmp_path, lambda tensors: tensors["model.layers.0.self_attn.indexer.index_qk_proj.weight"].fill(0))
    backend, text = load_target(tmp_path, weights="f32"), TOKENS[:42]
    usual = chain_logits(backend, text)[-1]

    def matters(position):
        changed = [*text[:position], END, *text[position + 1 :]]
        return not np.array_equal(chain_logits(backend, changed)[-1], usual)

    assert list(filter(matters, range(len(text)))) == [*range(12), 40, 41]


def reader_of(path, kind):
    """And the table's values."""
    rng = np.random.default_rng(0)
    stored = quantised(rng.standard_normal((204, 32), np.float32), kind, rng)
    path.write_bytes(stored.tobytes())
    tensors = {"ngrams.ngram_embedding.weight": Tensor(path, 0, kind.name.lower(), (204, 32), stored.nbytes)}
    return NgramReader(TABLE, Checkpoint("table", [path], tensors, is_gguf=True)), gguf.dequantize(stored, kind)


@pytest.mark.parametrize("kind", [Type.BF16, Type.Q8_0])
def test_each_node_reads_the_rows_of_its_own_ancestors(tmp_path, kind):
    reader, values = reader_of(tmp_path / "table", kind)
    tree = Rows(Cache([1, 2, 3, 4], [5, END], [-1, 0]), [7, 8, 9, 10], [1, 0, -1, 2], 0)
    ngrams = [(7, END, END), (8, 5, 4), (9, 4, 3), (10, 7, END), (6, END, END)]
    expected = []
    for ngram in ngrams:
        last, second, third = (token * factor for token, factor in zip(ngram, TABLE.hash.multipliers, strict=True))
        expected += [(last ^ second) % 101, 101 + (last ^ second ^ third) % 103]
    np.testing.assert_array_equal(reader.embed([tree, Rows(Cache(), [6], [-1], 0)]), values[expected].ravel())


def test_a_table_that_is_cut_short_later_gives_an_error(tmp_path):
    reader, _ = reader_of(tmp_path / "table", Type.BF16)
    (tmp_path / "table").write_bytes(b"")
    with pytest.raises(ForerunError, match="cut short"):
        reader.embed([Rows(Cache(), [6], [-1], 0)])


def test_the_table_takes_no_memory(folder):
    model = Model(folder)
    name = f"{NGRAMS}.ngram_embedding.shard_2.weight"
    huge = replace(model.checkpoint.tensors[name], shape=(2**32, 32), size=2**39)
    grown = replace(model.checkpoint, tensors={**model.checkpoint.tensors, name: huge})
    sizes = {TracedModel(model.decoder, checkpoint).packed_bytes("auto") for checkpoint in (model.checkpoint, grown)}
    assert len(sizes) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(f"{NGRAMS}.ngram_embedding.shard_2.weight"), "does not fit its table"),
        (lambda tensors: tensors.pop(f"{NGRAMS}.ngram_embedding.shard_0.weight"), "is missing"),
        (lambda tensors: tensors.pop(f"{NGRAMS}.layer_multipliers"), "layer_multipliers is missing"),
        (lambda tensors: tensors[f"{NGRAMS}.ngram_heads_vocab_sizes"].fill(0), "does not fit its table"),
        (lambda tensors: tensors[f"{NGRAMS}.ngram_heads_offsets"].fill(-1), "does not fit its table"),
    ],
)
def test_a_damaged_table_is_refused(folder, tmp_path, change, cause):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, change)
    with pytest.raises(ForerunError, match=cause):
        load_target(tmp_path)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("hc_count", 1), ("indexer_budget", 13), ("indexer_kv_heads", 2), ("indexer_head_dim", 4)],
        *[("ple_layer_ids", [0]), ("ple_layer_ids", "2"), ("ple_embed_dim", 127), ("ngram_size", 10**9)],
        *[("eos_token_id", []), ("output_gate_type", ["tanh"]), ("indexer_compress_ratio", None)],
    ],
)
def test_an_impossible_setting_is_refused_by_name(folder, key, value):
    config = json.loads((folder / "config.json").read_text())
    with pytest.raises(ForerunError, match=key):
        from_model_config(config | {key: value}).decoder()
