"""Every case in families/ follows transformers, and keeps its bits under any tree, batch and cache state."""

import functools
import random

import numpy as np
import pytest
from engines import all_pages_free, load_target, open_models, run_queue_of
from families import all_cases
from test_generated_configs import unread_settings
from test_invariance import RandomTrees
from tiny import VOCABULARY, chain_logits, reference_logits, result
from tiny_gguf import Type

from forerun import Engine, Recipe, Sampling, _core
from forerun.models.model import Model

CASES = all_cases()
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY - 2, 230).tolist()
SAMPLING = Sampling(max_tokens=40, min_tokens=40, seed=1, logprobs=2)
every_case = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A case's folder, and transformers' logits."""

    @functools.cache
    def write(name):
        folder = tmp_path_factory.mktemp("case")
        return folder, reference_logits(CASES[name].write(folder), TOKENS[:100])

    return write


def assert_follows(model, expected):
    logits = chain_logits(load_target(model, weights="f32", backend="native", threads=1), TOKENS[: len(expected)])
    np.testing.assert_allclose(logits, expected, atol=2e-3)


@every_case
def test_float32_logits_follow_transformers(written, name):
    assert_follows(*written(name))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.to_gguf])
def test_a_gguf_file_follows_transformers_and_may_mix_its_types(written, name, tmp_path):
    folder, expected = written(name)
    assert_follows(CASES[name].write_gguf(folder, tmp_path / "f32.gguf"), expected)
    mixed = CASES[name].write_gguf(folder, tmp_path / "mixed.gguf", (Type.Q8_0, Type.F16, Type.BF16))
    errors = np.linalg.norm(chain_logits(load_target(mixed), TOKENS[:100]) - expected, axis=1)
    assert np.median(errors / np.linalg.norm(expected, axis=1)) < 0.1  # a few rows choose other experts


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.outer])
def test_a_checkpoint_with_a_vision_tower_runs_its_text_model(name, tmp_path):
    assert_follows(tmp_path, reference_logits(CASES[name].write_outer(tmp_path), TOKENS[:40]))


def check_variations(case, seeds, folder):
    native = 0
    for seed in seeds:
        rng = random.Random(seed)
        changes = {key: rng.choice(values) for key, values in case.variations.items() if rng.random() < 0.5}
        expected = reference_logits(case.write(folder / str(seed), seed, **changes), TOKENS[:40])
        if not Model(folder / str(seed)).why_not_native:
            native += 1
            print(changes)
            assert_follows(folder / str(seed), expected)
    assert native >= len(seeds) / 2


@every_case
def test_a_generated_config_follows_transformers(name, tmp_path):
    check_variations(CASES[name], range(3), tmp_path)


@pytest.mark.slow
@every_case
def test_more_generated_configs_follow_transformers(name, tmp_path):
    check_variations(CASES[name], range(3, 15), tmp_path)


@every_case
def test_each_setting_of_transformers_class_is_accounted_for(name):
    case = CASES[name]
    assert unread_settings(case.model_type) <= {"output_router_logits", "router_aux_loss_coef", *case.harmless}


@every_case
def test_every_instruction_set_gives_the_same_bits(written, name):
    backend, logits = load_target(written(name)[0], weights="q4"), set()
    usual = _core.instruction_set()
    try:
        for instruction_set in _core.instruction_sets():
            _core.use_instruction_set(instruction_set)
            logits.add(chain_logits(backend, TOKENS[:40]).tobytes())
    finally:
        _core.use_instruction_set(usual)
    assert len(logits) == 1


@every_case
def test_trees_batches_prefixes_and_pre_emption_change_no_bit(written, name):
    folder, weights = written(name)[0], "q8"
    prompts = [TOKENS[:5], TOKENS[:70], TOKENS, TOKENS[40:150]]
    expected = [Engine(folder, "off", weights=weights, threads=1).generate(prompt, SAMPLING) for prompt in prompts]
    follow_up = prompts[1] + expected[1].token_ids + TOKENS[:9]
    prompts.append(follow_up)
    expected.append(Engine(folder, "off", weights=weights, threads=1).generate(follow_up, SAMPLING))
    trees = RandomTrees([p + e.token_ids for p, e in zip(prompts, expected, strict=True)], random.Random(0))

    roomy = Engine(folder, Recipe(drafter=trees), weights=weights, threads=3)
    outputs = [*roomy.generate_batch(prompts[:-1], SAMPLING), roomy.generate(follow_up, SAMPLING)]
    assert list(map(result, outputs)) == list(map(result, expected))
    assert 0 < sum(output.stats.accepted for output in outputs) < sum(output.stats.drafted for output in outputs)
    assert outputs[-1].stats.cached_tokens > 90

    # Three requests fit as they start, and not as they end.
    loader = open_models(folder, weights=weights).loader
    tight = Engine(
        folder, Recipe(drafter=trees), weights=weights, memory=budget_for(loader, 3 * loader.fixed_pages + 13)
    )
    outputs = tight.generate_batch(prompts, SAMPLING)
    assert list(map(result, outputs)) == list(map(result, expected))
    assert run_queue_of(tight).preemptions and any(output.stats.drafted for output in outputs)
    assert all_pages_free(roomy) and all_pages_free(tight)


def budget_for(loader, pages):
    """Drafting takes up to an eighth."""
    return pages * loader.page_bytes * 8 // 7
