"""The arithmetic, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers
from engines import load_target, models_of
from tiny import REAL_MODEL, VOCABULARY, altered, chain_logits, reference, reference_logits

from forerun import Engine, Sampling
from forerun.models.model import Model

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 150).tolist()
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
SHAPES = {
    "grouped": {},
    "one key head, tied": {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "wide heads": {"num_key_value_heads": 4, "head_dim": 80},
    "odd sizes": {"hidden_size": 70, "num_attention_heads": 5, "num_key_value_heads": 5, "intermediate_size": 601},
    "sharded": {"shard": "40kB"},
    "stored in bf16": {"dtype": "bfloat16"},
    "stored in f16": {"dtype": "float16"},
    "linear rope": {"rope": json.dumps({"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0})},
    "llama3 rope": {"rope": json.dumps({"rope_type": "llama3", "rope_theta": 5000.0, **LLAMA3})},
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_float32_logits_match(tiny, shape, instruction_set):
    folder = tiny(**shape)
    logits = chain_logits(load_target(folder, weights="f32"), TOKENS)
    np.testing.assert_allclose(logits, reference_logits(reference(folder), TOKENS), atol=3e-4)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_greedy_text_matches(tiny, shape):
    folder = tiny(**shape)
    expected = reference(folder).generate(torch.tensor([TOKENS[:20]]), max_new_tokens=40, repetition_penalty=1.3)
    sampling = Sampling(temperature=0, max_tokens=40, repetition_penalty=1.3)
    assert Engine(folder, weights="f32").generate(TOKENS[:20], sampling).token_ids == expected[0, 20:].tolist()


@pytest.mark.parametrize(
    ("stored", "weights", "packed", "error"),
    [
        ("bfloat16", "auto", "bf16", 0.002),
        ("float16", "auto", "f16", 0.002),
        ("float32", "bf16", "bf16", 0.02),
        ("bfloat16", "q8", "q8", 0.03),
        ("bfloat16", "q4", "q4", 0.25),
    ],
)
def test_other_formats_stay_close(tiny, stored, weights, packed, error):
    folder = tiny(dtype=stored, initializer_range=0.08)  # larger random weights amplify any rounding
    backend, expected = load_target(folder, weights=weights), reference_logits(reference(folder), TOKENS)
    assert backend.weights == packed
    assert np.linalg.norm(chain_logits(backend, TOKENS) - expected) < error * np.linalg.norm(expected)


def test_float32_tensors_get_a_float32_cache_whatever_the_config_says(target, tmp_path):
    stored = chain_logits(load_target(altered(target, tmp_path, dtype=None)), TOKENS)
    assert stored.tobytes() == chain_logits(load_target(target, weights="f32"), TOKENS).tobytes()


@pytest.mark.real_model
def test_a_real_model_matches():
    messages = [{"role": "user", "content": "Why is the sky blue? Give 2 reasons."}]
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(REAL_MODEL), reference(REAL_MODEL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=40)[0].tolist()
    engine = Engine(REAL_MODEL, "draft-model", draft=REAL_MODEL, weights="f32")
    output = engine.generate(messages, Sampling(temperature=0, max_tokens=40))
    assert prompt + output.token_ids == expected
    assert output.text == tokenizer.decode(expected[len(prompt) :], skip_special_tokens=True)
    assert output.stats.passes < 20
    logits = chain_logits(models_of(engine).target, expected)
    np.testing.assert_allclose(logits, reference_logits(model, expected), atol=1e-3)


@pytest.mark.real_model
def test_a_real_tokenizer_matches():
    ours, theirs = Model(REAL_MODEL).tokenizer, transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    text = "Ünïcode 🦊 世界, 12345.6\n\n\tdef f():  pass <|im_end|> "
    assert ours.encode(text) == theirs.encode(text)
    text = text.replace("<|im_end|>", "<|im_end| [a] </b>")  # transformers would take a whole one for the token
    turns = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
    assert ours.encode(turns) == theirs.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
