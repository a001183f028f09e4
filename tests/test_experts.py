"""Mixtures of experts. test_family_cases.py compares their logits with transformers'."""

import numpy as np
import pytest
from engines import load_target, open_models
from families import all_cases
from safetensors.numpy import load_file, save_file
from tiny import altered, chain_logits

from forerun import Engine, ForerunError

CASES = all_cases()


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite")
    CASES["Granite MoE"].write(folder)
    return folder


def test_quantising_leaves_the_routers_alone(granite):
    stacks = load_target(granite, weights="q4").model.stacks
    assert {stack.format("q4").name for name, stack in stacks.items() if "router" in name} == {"f32"}
    assert {stack.format("q4").name for name, stack in stacks.items() if "experts" in name} == {"q4"}


def test_a_router_that_gives_nan_is_an_error(granite, tmp_path):
    folder = altered(granite, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.block_sparse_moe.router.layer.weight"][-1, 0] = np.nan
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ForerunError, match="not finite"):
        Engine(folder, "off").generate("abc")


@pytest.mark.parametrize(
    ("changes", "cause"), [({"num_local_experts": 5}, "has shape"), ({"num_experts_per_tok": 7}, "from 1 to 6")]
)
def test_a_config_that_does_not_match_the_experts_is_refused(granite, tmp_path, changes, cause):
    with pytest.raises(ForerunError, match=cause):
        Engine(altered(granite, tmp_path, **changes))


def test_a_pass_reports_the_experts_that_it_read_and_the_hint_counts_one_rows(granite):
    backend, hint = load_target(granite), open_models(granite).target_cost_hint()
    chain_logits(backend, [1])
    assert backend.experts_share == 3 / 6 == pytest.approx(hint.row_experts / hint.all_experts)
    chain_logits(backend, list(range(40)))
    assert backend.experts_share == 1
    assert hint.row_experts < hint.reading < hint.all_experts
