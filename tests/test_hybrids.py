"""Forms in which LFM, Granite 4 and Nemotron-H are published, beyond those of their cases in families/."""

import json
from dataclasses import replace

import pytest
import torch
from families.mamba2 import DENSE_GRANITE
from test_family_cases import CASES, TOKENS, assert_follows
from tiny import reference_logits, write_tokenizer

from forerun import ForerunError
from forerun.errors import UnsupportedError
from forerun.models.model import Model
from forerun.nn.families import from_model_config

ATTENTION_ONLY = {"layer_types": ["full_attention"] * 3}


def write(name, folder, **changes):
    return reference_logits(CASES[name].write(folder, **changes), TOKENS[:40])


def write_gguf(name, folder, changes):
    def to_gguf(config, tensors):
        architecture, header, named = CASES[name].to_gguf(config, tensors)
        return architecture, header | changes, named

    return replace(CASES[name], to_gguf=to_gguf).write_gguf(folder, folder / "model.gguf")


def change_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config.keys() - set(without)}))


@pytest.mark.parametrize(
    "changes",
    [
        DENSE_GRANITE,
        DENSE_GRANITE | {"position_embedding_type": "nope"},
        ATTENTION_ONLY | {"position_embedding_type": "rope"},
        {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_groups": 1},
    ],
    ids=["dense", "dense without RoPE", "experts without Mamba", "Mamba without experts"],
)
def test_each_kind_of_granite_4_runs_from_gguf(changes, tmp_path):
    expected = write("Granite 4", tmp_path, **changes)
    assert_follows(write_gguf("Granite 4", tmp_path, {}), expected)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_a_granite_4_may_have_no_shared_mlp(tmp_path):
    torch.manual_seed(0)
    case = CASES["Granite 4"]
    model = case.build(case.config(shared_intermediate_size=0)).eval()
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    assert_follows(tmp_path, reference_logits(model, TOKENS[:40]))


def test_granites_scales_of_0_are_off_in_a_gguf_file(tmp_path):
    plain = {"embedding_multiplier": 1, "attention_multiplier": 0.25, "residual_multiplier": 1, "logits_scaling": 1}
    expected = write("Granite 4", tmp_path, **plain)
    zeros = dict.fromkeys(("embedding_scale", "attention.scale", "residual_scale", "logit_scale"), 0.0)
    assert_follows(write_gguf("Granite 4", tmp_path, zeros), expected)


def test_lfm3s_partial_default_rope_is_the_proportional_one(tmp_path):
    expected = write("LFM3", tmp_path)
    full = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": 0.5}
    change_config(tmp_path, rope_parameters={"full_attention": full, "sliding_attention": {"rope_theta": 10000}})
    assert_follows(tmp_path, expected)


def test_lfm2s_first_configs_have_other_keys(tmp_path):
    expected = write("LFM2", tmp_path, tie_word_embeddings=False)
    newer = ("layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings")
    change_config(tmp_path, without=newer, full_attn_idxs=[1], block_ff_dim=130, rope_theta=1e6, tie_embedding=False)
    assert_follows(tmp_path, expected)


def test_nemotrons_layers_may_be_listed_by_their_old_names(tmp_path):
    expected = write("Nemotron 3", tmp_path)
    change_config(
        tmp_path,
        without=("hybrid_override_pattern", "num_hidden_layers"),
        layers_block_type=["mamba", "moe", "attention", "moe"],
        time_step_limit=[0.0, float("inf")],
    )
    assert_follows(tmp_path, expected)


def test_a_choice_among_groups_of_experts_needs_pytorch():
    with pytest.raises(UnsupportedError, match="n_group"):
        from_model_config(CASES["Nemotron 3"].config(n_group=2).to_dict()).decoder()


@pytest.mark.parametrize("kv_heads", [[0, 2], [0, 2, 4], [0, -2, 0], ["0", "2", "0"]])
def test_a_bad_list_of_kv_heads_is_refused(kv_heads, tmp_path):
    CASES["LFM2"].write(tmp_path)
    with pytest.raises(ForerunError, match="num_key_value_heads"):
        Model(write_gguf("LFM2", tmp_path, {"attention.head_count_kv": kv_heads}))
