"""What the cases in families/ do not reach: Gemma 4's published configs, its views, and impossible settings."""

import json

import numpy as np
import pytest
from engines import load_target
from families import all_cases
from families.gemma4 import FULL, SLIDING
from test_family_cases import TOKENS, assert_follows
from tiny import reference_logits

from forerun import Engine, Sampling
from forerun.backends.base import PassSpec, View, chain_rows
from forerun.backends.branches import prefill
from forerun.errors import ForerunError, UnsupportedError
from forerun.nn.families import from_model_config

CASES = all_cases()


def published_config(case):
    """It states global_head_dim, where transformers now saves per_layer_config."""
    config = case.config().to_dict() | case.settings
    del config["per_layer_config"]
    return config


@pytest.mark.parametrize("name", ["Gemma 4 E2B", "Gemma 4 26B"])
def test_a_published_config_follows_transformers(name, tmp_path):
    expected = reference_logits(CASES[name].write(tmp_path), TOKENS[:40])
    (tmp_path / "config.json").write_text(json.dumps(published_config(CASES[name])))
    assert_follows(tmp_path, expected)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"num_kv_shared_layers": 4}, ForerunError, "a layer of each type"),
        ({"num_kv_shared_layers": 5}, ForerunError, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 8}, ForerunError, "below vocab_size"),
        ({"global_head_dim": 31}, ForerunError, "must be even"),
        ({"per_layer_config": {"1": {"head_dim": 32}}}, UnsupportedError, "per_layer_config"),
        ({"per_layer_config": {"0": {"sliding_window": 8}}}, UnsupportedError, "per_layer_config"),
        ({"rope_parameters": {FULL: {"rope_type": "yarn"}, SLIDING: {}}}, UnsupportedError, "yarn"),
    ],
)
def test_settings_that_cannot_be_applied_are_refused(changes, error, cause):
    with pytest.raises(error, match=cause):
        from_model_config(published_config(CASES["Gemma 4 E2B"]) | changes).decoder()


def test_skipping_layers_changes_no_token_and_is_refused_where_they_share_kv(tmp_path):
    sampling = Sampling(max_tokens=30, min_tokens=30, seed=1)
    CASES["Gemma 4 26B"].write(tmp_path / "26B", num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2)
    plain, drafted = (Engine(tmp_path / "26B", how).generate(TOKENS[:30], sampling) for how in ("off", "skip-layers"))
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.drafted

    CASES["Gemma 4 E2B"].write(tmp_path / "E2B", hidden_size_per_layer_input=0)
    with pytest.raises(ForerunError, match="only the hidden state"):
        Engine(tmp_path / "E2B", "skip-layers")


def test_an_early_exit_changes_no_bit_of_the_pass_that_verifies_it(tmp_path):
    """As with Kangaroo. The hidden state at the exit is not enough to go on from."""
    CASES["Gemma 4 E2B"].write(tmp_path)
    backend = load_target(tmp_path, threads=1)
    cache = backend.open(())
    assert prefill(backend, cache, TOKENS[:20])
    rows = chain_rows(cache, TOKENS[20:25], 5)
    (expected,) = backend.forward([rows])
    backend.commit(cache, ())

    fork = backend.fork(cache, scratch=True)
    backend.forward([chain_rows(fork, TOKENS[20:23])], PassSpec(taps=[1], view=View(exit=1)))
    (verified,) = backend.forward([rows])
    np.testing.assert_array_equal(verified.logits, expected.logits)
