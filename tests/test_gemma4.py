"""What the cases in families/ do not reach: Gemma 4's published configs, its views, and impossible settings."""

import json

import pytest
from families import all_cases
from families.gemma4 import FULL, SLIDING
from test_family_cases import TOKENS, assert_follows
from tiny import reference_logits

from forerun import Engine, Sampling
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
