"""gpt-oss as it is published, with its experts in MXFP4."""

import json
import shutil

import numpy as np
import pytest
import torch
from engines import load_target, open_models
from families.gpt_oss import CASES
from safetensors.numpy import load_file, save_file
from tiny import chain_logits, reference_logits
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from forerun import ForerunError, _core
from forerun.models.model import Model

(CASE,) = CASES
TOKENS = list(range(3, 243, 6))
EXPERTS = "model.layers.0.mlp.experts"


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """The folder, and transformers' model with the values that the blocks stand for."""
    folder = tmp_path_factory.mktemp("mxfp4")
    model = CASE.write(folder, swiglu_limit=1.5)  # which the tiny model's values reach
    tensors = load_file(folder / "model.safetensors")
    rng = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = rng.integers(0, 256, (count, outputs, inputs // 32, 16), np.uint8)
        scales = tensors[f"{name}_scales"] = rng.integers(121, 124, blocks.shape[:-1], np.uint8)
        values = convert_moe_packed_tensors(torch.from_numpy(blocks), torch.from_numpy(scales), dtype=torch.float32)
        model.get_parameter(name).data.copy_(values)
    save_file(tensors, folder / "model.safetensors")
    change_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return folder, model


def test_the_blocks_are_read_as_the_values_that_transformers_gives_them(published):
    folder, model = published
    tensors = open_models(folder).loader.traced.checkpoint.tensors
    gate_up = model.get_parameter(f"{EXPERTS}.gate_up_proj").detach().numpy().swapaxes(1, 2)
    down = model.get_parameter(f"{EXPERTS}.down_proj").detach().numpy().swapaxes(1, 2)
    for name, expected in {"gate": gate_up[:, ::2], "up": gate_up[:, 1::2], "down": down}.items():
        np.testing.assert_array_equal(tensors[f"{EXPERTS}.{name}_proj.weight"].read_floats(), expected.ravel())


@pytest.mark.parametrize(("weights", "tolerance"), [("auto", 0.02), ("q8", 0.1)])
def test_the_experts_stay_in_mxfp4_and_follow_transformers(published, weights, tolerance):
    folder, model = published
    backend = load_target(folder, weights=weights)
    formats = {stack.format(weights) for name, stack in backend.model.stacks.items() if ".experts." in name}
    assert formats == {_core.Format.mxfp4}
    expected = reference_logits(model, TOKENS)
    errors = np.linalg.norm(chain_logits(backend, TOKENS) - expected, axis=1)
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < tolerance  # inputs are rounded to 8 bits


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda scales: None, "down_proj_scales' is missing"),
        (lambda scales: scales[:, :, :1].copy(), "not in MXFP4"),
        (lambda scales: scales.astype(np.float32), "not in MXFP4"),
    ],
)
def test_blocks_without_their_scales_are_refused(published, tmp_path, damage, message):
    folder = shutil.copytree(published[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    if (scales := damage(tensors.pop(f"{EXPERTS}.down_proj_scales"))) is not None:
        tensors[f"{EXPERTS}.down_proj_scales"] = scales
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ForerunError, match=message):
        load_target(folder)


def test_another_quantisation_goes_to_pytorch(published, tmp_path):
    folder = shutil.copytree(published[0], tmp_path / "model")
    change_config(folder, quantization_config={"quant_method": "fp8"})
    assert "quantization_config" in Model(folder).why_not_native


def test_the_20b_model_is_not_refused_as_if_it_were_bfloat16(published, tmp_path):
    folder = shutil.copytree(published[0], tmp_path / "model")
    sizes = {"vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_local_experts": 32}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64}
    change_config(folder, **sizes, **heads, num_hidden_layers=24, layer_types=None)
    assert open_models(folder).loader.estimated_bytes("bf16") == pytest.approx(13.76e9, rel=0.02)  # its files' size
