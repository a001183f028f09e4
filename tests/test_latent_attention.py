"""GLM-4.7-Flash's cache and its layer for multi-token prediction, and the deepseek2 files of other models."""

import dataclasses
import shutil

import numpy as np
import pytest
from engines import load_target, open_models
from families.glm4_moe_lite import CASES
from safetensors.numpy import load_file, save_file
from test_gpt_oss import change_config
from tiny import chain_logits, reference_logits

from forerun import ForerunError, _core
from forerun.models.model import Model

(CASE,) = CASES
TOKENS = list(range(3, 243, 6))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    CASE.write(folder)
    return folder


def test_the_published_heads_are_cached_in_their_compressed_form(tmp_path):
    heads = {"num_attention_heads": 20, "num_key_value_heads": 20, "qk_nope_head_dim": 192, "v_head_dim": 256}
    model = CASE.write(tmp_path, **heads, kv_lora_rank=512, qk_rope_head_dim=64, num_hidden_layers=1)
    models = open_models(tmp_path, weights="f16")
    compressed = _core.PAGE_SLOTS * (512 + 64) * 2 * 2  # as keys and as values, in float16
    assert compressed <= models.loader.page_bytes < 1.1 * compressed  # a page has some padding
    np.testing.assert_allclose(chain_logits(models.load_target(), TOKENS), reference_logits(model, TOKENS), atol=0.05)


def test_the_layer_after_the_last_is_left_unread_if_it_is_for_drafting(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    extra = {"model.layers.2.eh_proj.weight": np.ones((64, 128), np.float32)}
    save_file(load_file(copy / "model.safetensors") | extra, copy / "model.safetensors")
    with pytest.raises(ForerunError, match=r"eh_proj\.weight' has no place"):
        load_target(copy)
    change_config(copy, num_nextn_predict_layers=1)
    np.testing.assert_array_equal(chain_logits(load_target(copy), TOKENS), chain_logits(load_target(folder), TOKENS))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"n_group": 4, "topk_group": 2}, "n_group"),
        ({"attention_bias": True}, "attention_bias"),
        ({"n_shared_experts": 0}, "n_shared_experts"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, "rope_type"),
    ],
)
def test_a_config_with_other_features_goes_to_pytorch(folder, tmp_path, changes, cause):
    copy = shutil.copytree(folder, tmp_path / "model")
    change_config(copy, **changes)
    assert cause in Model(copy).why_not_native


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"expert_gating_func": 1}, "expert_gating_func"),
        ({"blk.1.exp_probs_b.bias": None}, "expert_gating_func"),
        ({"expert_group_count": 4, "expert_group_used_count": 2}, "expert_group_count"),
        ({"expert_shared_count": 0}, "expert_shared_count"),
        ({"rope.scaling.type": "yarn", "rope.scaling.factor": 40.0}, "rope.scaling"),
        ({"rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ({"attention.temperature_scale": 0.1}, "temperature_scale"),
        ({"attention.key_length_mla": None}, "key_length_mla"),
        ({"attention.key_length_mla": 4}, "key_length_mla"),
    ],
)
def test_a_deepseek2_file_with_other_features_is_refused_by_name(folder, tmp_path, changes, cause):
    def to_gguf(config, tensors):
        """None takes a key or a tensor away."""
        architecture, header, named = CASE.to_gguf(config, tensors)
        header = {key: value for key, value in (header | changes).items() if value is not None}
        return architecture, header, {name: values for name, values in named.items() if name not in changes}

    path = dataclasses.replace(CASE, to_gguf=to_gguf).write_gguf(folder, tmp_path / "model.gguf")
    with pytest.raises(ForerunError, match=cause):
        Model(path)
