"""What test_family_cases.py leaves out of Inkling 2: its published config, a second GGUF layout and a longer loop."""

import json
from dataclasses import replace

import pytest
import torch
from families.inkling2 import CASES, FULL, SLIDING, to_unsloth_gguf
from safetensors.torch import load_file, save_file
from test_family_cases import TOKENS, assert_follows
from tiny import reference_logits

from forerun import ForerunError
from forerun.backends.native.traced_model import TracedModel
from forerun.errors import UnsupportedError
from forerun.models.model import Model
from forerun.nn.families import from_model_config
from forerun.nn.ops import KvSlot
from forerun.nn.weights import Weight

_, LOOPED = CASES
TWO_BLOCKS_OF_TWO = {
    "num_hidden_layers": 7,
    "layer_types": [SLIDING, FULL] * 3 + [SLIDING],
    "n_layers_per_attn_res_block": 2,
    "loop_layer_index_start": 2,
    "loop_layer_index_end": 6,
    "conv_kernel_size": 3,
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inkling2")
    return folder, reference_logits(LOOPED.write(folder, **TWO_BLOCKS_OF_TWO), TOKENS[:40])


def mini(**changes):
    return from_model_config({"model_type": "inkling2_loop", "text_config": changes})


def test_a_config_may_have_the_published_keys(written, tmp_path):
    folder, expected = written
    text = json.loads((folder / "config.json").read_text())
    text["intermediate_size"] = text.pop("moe_intermediate_size")
    text["sconv_kernel_size"] = text.pop("conv_kernel_size")
    text["model_max_length"] = text.pop("max_position_embeddings")
    text["local_layer_ids"] = [layer for layer, kind in enumerate(text.pop("layer_types")) if kind == SLIDING]
    text = {key: value for key, value in text.items() if not key.startswith("loop_")}
    text["loop_config"] = {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 8, "is_varloop": False}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "inkling2_loop", "text_config": text}))
    for name in "model.safetensors", "tokenizer.json":
        (tmp_path / name).symlink_to(folder / name)
    assert Model(tmp_path).context == 2048
    assert_follows(tmp_path, expected)


def test_unsloths_gguf_layout_follows_transformers(written, tmp_path):
    folder, expected = written
    assert_follows(replace(LOOPED, to_gguf=to_unsloth_gguf).write_gguf(folder, tmp_path / "model.gguf"), expected)


def test_every_pass_shares_one_copy_of_each_matrix(written):
    model = Model(written[0])
    nodes = TracedModel(model.decoder, model.checkpoint).nodes
    stacks = {tuple(stack) for node in nodes for stack in node.stacks}
    weights = [weight for stack in stacks for weight in stack]
    assert len(weights) == len(set(weights))


def test_scores_over_depth_may_overflow_an_exponential(tmp_path):
    model = LOOPED.write(tmp_path)
    with torch.no_grad():
        model.model.final_input.query *= 2000
    model.save_pretrained(tmp_path)
    assert_follows(tmp_path, reference_logits(model, TOKENS[:8]))


def test_a_looped_weight_is_stored_once_and_multiplied_in_each_pass():
    once, twice, thrice = (mini(loop_num_passes=passes).decoder() for passes in (1, 2, 3))
    assert set(twice.find(Weight)) == set(thrice.find(Weight))
    assert thrice.active_size - twice.active_size == twice.active_size - once.active_size > 10**9
    assert len(thrice.find(KvSlot)) == 48


def test_quantised_experts_are_refused_by_name(written, tmp_path):
    with pytest.raises(UnsupportedError, match="NVFP4"):
        quantised = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        from_model_config({"model_type": "inkling2_loop", "text_config": {}, "quantization_config": quantised})

    # The config need not say so.
    tensors = load_file(written[0] / "model.safetensors")
    name = next(name for name in tensors if name.endswith("w13_weight"))
    save_file(tensors | {name: tensors[name].to(torch.float8_e4m3fn)}, tmp_path / "model.safetensors")
    for name in "config.json", "tokenizer.json":
        (tmp_path / name).symlink_to(written[0] / name)
    with pytest.raises(ForerunError, match="w13_weight as f8_e4m3"):
        assert_follows(tmp_path, written[1])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"loop_config": [6, 18]}, "loop_config"),
        ({"loop_config": {"core_start": 5}}, "whole blocks"),
        ({"loop_config": {"core_start": 18, "core_end": 6}}, "whole blocks"),
        ({"loop_config": {"core_end": 30}}, "loop_layer_index_end"),
        ({"loop_config": {"num_passes": 10**6}}, "loop_num_passes"),
        ({"num_hidden_layers": 400, "n_layers_per_attn_res_block": 1}, "n_layers_per_attn_res_block"),
        ({"unpadded_vocab_size": 300000}, "unpadded_vocab_size"),
        ({"swa_num_key_value_heads": 5}, "swa_num_key_value_heads"),
        ({"sconv_kernel_size": 10**6}, "conv_kernel_size"),
        ({"log_scaling_n_floor": 0}, "log_scaling_n_floor"),
        ({"scoring_func": "softmax"}, "scoring_func"),
    ],
)
def test_an_absurd_config_is_refused_by_its_key(changes, cause):
    with pytest.raises(ForerunError, match=cause):
        mini(**changes).decoder()
