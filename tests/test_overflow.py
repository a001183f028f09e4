"""Keys, values and weights beyond the range of float16 give the right tokens, or an error for their request alone."""

import shutil

import numpy as np
import pytest
from engines import load_target, models_of
from safetensors.torch import load_file, save_file
from tiny import chain_logits, of_family, reference, reference_logits, result

from forerun import Engine, Sampling
from forerun.backends.base import Rows
from forerun.errors import ForerunError

TEXT = list(range(40, 110))
HUGE = 2.0**18
RARE = 7  # the token whose keys or values overflow, in `spiked`
GREEDY = Sampling(temperature=0, max_tokens=12, logprobs=2)


def edited(folder, destination, edit):
    copy = shutil.copytree(folder, destination)
    tensors = load_file(copy / "model.safetensors")
    for name, tensor in tensors.items():
        edit(name, tensor)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def rescaled(folder, destination, raised, lowered, factor=HUGE):
    """The same function, if the one is multiplied by the other."""

    def edit(name, tensor):
        if raised in name:
            tensor *= factor
        if lowered in name:
            tensor /= factor

    return edited(folder, destination, edit)


def spiked(folder, destination, projection):
    """One token alone fills the last input, which only the projection's last row reads. No one row foretells that."""

    def edit(name, tensor):
        if "embed_tokens" in name:
            tensor[:, -1] = 0
            tensor[RARE, -1] = 1
        if f"layers.0.self_attn.{projection}.weight" in name:
            tensor[-1, -1] = 1e6

    return edited(folder, destination, edit)


def logits_of(folder, weights="auto"):
    return chain_logits(load_target(folder, weights=weights, threads=1), TEXT)


@pytest.mark.parametrize("factor", [HUGE, 1 / HUGE])
@pytest.mark.parametrize(
    ("family", "raised", "lowered"),
    [
        ("Llama 3", "k_proj", "q_proj"),
        ("Llama 3", "v_proj", "o_proj"),
        ("Qwen2", "k_proj", "q_proj"),
        ("Qwen2", "v_proj", "o_proj"),
        ("Qwen3", "k_norm", "q_norm"),
        ("Gemma 2", "k_proj", "q_proj"),
    ],
)
def test_rescaled_keys_and_values_give_the_same_logits(tiny, tmp_path, family, raised, lowered, factor):
    folder = of_family(tiny, family, dtype="bfloat16")
    scaled = rescaled(folder, tmp_path / "scaled", raised, lowered, factor)
    np.testing.assert_allclose(logits_of(scaled), logits_of(folder), atol=1e-3)


@pytest.mark.parametrize("weights", ["f16", "q8", "q4"])
@pytest.mark.parametrize("factor", [2.0**16, 2.0**26])
def test_weights_out_of_a_formats_range_keep_their_type(target, tmp_path, weights, factor):
    scaled = rescaled(target, tmp_path / "scaled", "up_proj", "down_proj", factor)
    expected = reference_logits(reference(target), TEXT)
    error_allowed = 1.2 * np.linalg.norm(logits_of(target, weights) - expected)
    first = logits_of(scaled, weights)
    assert np.linalg.norm(first - expected) < error_allowed
    assert logits_of(scaled, weights).tobytes() == first.tobytes()  # from the weight cache


@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
def test_an_overflow_spoils_only_the_rows_that_see_it(tiny, tmp_path, projection, instruction_set):
    """One layer with a window of 16 forgets the token, however the pass is cut."""
    folder = spiked(of_family(tiny, "Mistral", dtype="bfloat16", num_hidden_layers=1), tmp_path / "spiked", projection)
    tokens = [*TEXT[:20], RARE, *TEXT[20:]]
    backend = load_target(folder, threads=1)
    whole = chain_logits(backend, tokens)
    assert np.flatnonzero(np.isnan(whole).all(axis=1)).tolist() == list(range(20, 36))
    sound = np.isfinite(whole).all(axis=1)
    assert sound.sum() == len(tokens) - 16
    np.testing.assert_allclose(whole[sound], reference_logits(reference(folder), tokens)[sound], atol=0.05)
    cache = backend.open(())
    for token, expected in zip(tokens, whole, strict=True):
        ((logits, _),) = backend.forward([Rows(cache, [token], [-1], 1)])
        backend.commit(cache, [token])
        np.testing.assert_array_equal(logits[0], expected)


@pytest.mark.parametrize("projection", ["k_proj", "v_proj"])
@pytest.mark.parametrize("recipe", ["off", "draft-model"])
def test_an_overflow_fails_its_request_and_leaves_its_pages_harmless(tiny, draft, tmp_path, projection, recipe):
    folder = spiked(tiny(dtype="bfloat16"), tmp_path / "spiked", projection)
    sampling = Sampling(temperature=0, max_tokens=12, logprobs=2, logit_bias={RARE: -100})
    prompts = [TEXT[:3], TEXT[:40], TEXT[5:38]]
    expected = [result(Engine(folder, "off", threads=1).generate(prompt, sampling)) for prompt in prompts]
    engine = Engine(folder, recipe, None if recipe == "off" else draft, threads=1)
    for prompt, answer in zip(prompts, expected, strict=True):
        with pytest.raises(ForerunError, match="not finite"):
            engine.generate([*prompt, *[RARE] * 40], sampling)
        assert result(engine.generate(prompt, sampling)) == answer
        models_of(engine).forget()
    wide = Engine(folder, "off", weights="f32", threads=1).generate([*TEXT, RARE], GREEDY)
    assert wide.token_ids[0] == reference_logits(reference(folder), [*TEXT, RARE])[-1].argmax()


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("recipe", ["auto", "draft-model"])
def test_a_draft_models_overflow_changes_nothing(target, tiny, tmp_path, recipe, temperature):
    draft = spiked(tiny(dtype="bfloat16"), tmp_path / "spiked", "v_proj")
    prompt = [*TEXT, RARE]
    sampling = Sampling(temperature=temperature, seed=1, max_tokens=12, logprobs=2)
    assert np.isnan(chain_logits(load_target(draft, threads=1), prompt)[-1]).all()
    expected = result(Engine(target, "off", threads=1).generate(prompt, sampling))
    assert result(Engine(target, recipe, draft, threads=1).generate(prompt, sampling)) == expected
