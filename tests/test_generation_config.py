"""Each key of a generation config or a GGUF header is applied as transformers or llama.cpp would, or refused."""

import json
import math
import random
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from test_cuda_graph import device, on  # noqa: F401
from test_other_inputs import chirp, seq2seq, whisper  # noqa: F401
from tiny import END, VOCABULARY, altered, reference, reference_logits
from tiny_gguf import write_gguf

from forerun import Engine, ForerunError, Sampling
from forerun.models.generation_rules import UNSUPPORTED, parse_rules
from forerun.models.gguf.sampling import as_generation_config
from forerun.models.inputs import ModelInput
from forerun.models.model import Model
from forerun.sampling import defaults
from forerun.sampling.defaults import for_server, from_generation_config, with_options
from forerun.sampling.logit_rules import logit_rules_for
from forerun.sampling.sampler import Sampler

PROMPT = list(b"abcabcab")
GREEDY = Sampling(temperature=0, max_tokens=12)
RULES = [
    *("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "no_repeat_ngram_size"),
    *("encoder_no_repeat_ngram_size", "forced_bos_token_id", "forced_eos_token_id", "min_length", "stop_strings"),
]
HARMLESS = {
    "read elsewhere": "do_sample eos_token_id decoder_start_token_id",
    "only cut an answer short, or repeat it": "max_length max_time num_return_sequences",
    "only tune a beam search": "early_stopping length_penalty diversity_penalty num_beam_groups low_memory",
    "leave a finite distribution as it is": "renormalize_logits remove_invalid_values",
    "speed": "use_cache cache_implementation cache_config max_cache_len compile_config disable_compile "
    "continuous_batching_config prefill_chunk_size",
    "transformers' own drafting": "use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule "
    "assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit "
    "assistant_lookbehind target_lookbehind assistant_ensemble_weight speculation_type",
    "the form of inputs and outputs": "output_attentions output_hidden_states output_scores output_logits "
    "return_dict_in_generate pad_token_id bos_token_id _from_model_config transformers_version",
}
ACTED_ON = [*RULES, *UNSUPPORTED, *defaults.DEFAULTS, *defaults.SEARCHES, *defaults.MISSING_SAMPLERS]


def configured(folder, destination, **config):
    return altered(folder, destination, "generation_config.json", **config)


def as_a_command(folder, prompt, speculate="off", draft=None, **chosen):
    sampling = from_generation_config(Model(folder).generation_config, chosen)
    return Engine(folder, speculate, draft, threads=1).generate(prompt, sampling)


def transformers_answer(model, prompt, **config):
    config = transformers.GenerationConfig(**{"eos_token_id": END, "pad_token_id": END, **config})
    return model.generate(torch.tensor([prompt]), config)[0, 1 if model.config.is_encoder_decoder else len(prompt) :]


def random_config(rng):
    """A bias keeps the text to a few tokens and the end, so that every other key has something to act on."""
    few = [*b"abcd", END]

    def words(count, longest):
        return [rng.choices(few, k=rng.randint(1, longest)) for _ in range(count)]

    keys = {
        "suppress_tokens": [rng.choice(few), 5000],
        "begin_suppress_tokens": rng.sample(few, 3),
        "bad_words_ids": words(5, 3),
        "no_repeat_ngram_size": rng.randint(1, 4),
        "encoder_no_repeat_ngram_size": rng.randint(1, 3),
        "min_new_tokens": rng.randint(1, 14),
        "min_length": rng.randint(1, 15),
        "repetition_penalty": 1.2,
        "forced_bos_token_id": 7,
        "forced_eos_token_id": 8,
    }
    biases = [[[token], 9.0] for token in few] + [[word, rng.uniform(-5, 12)] for word in words(4, 3)]
    return {"max_new_tokens": 16, "sequence_bias": biases} | dict(rng.sample(sorted(keys.items()), 4))


def test_every_field_of_transformers_generation_config_is_accounted_for():
    harmless = " ".join(HARMLESS.values()).split()
    assert set(vars(transformers.GenerationConfig())) - {*ACTED_ON, *harmless} == set()


def test_generated_configs_give_transformers_tokens_with_and_without_a_tree(target, draft, tmp_path):
    model, accepted = reference(target), 0
    for seed in range(30):
        config, prompt = random_config(random.Random(seed)), PROMPT if seed % 3 else PROMPT[:1]
        folder = configured(target, tmp_path / str(seed), **config)
        expected = transformers_answer(model, prompt, **config).tolist()
        assert as_a_command(folder, prompt).token_ids == expected, config
        drafted = as_a_command(folder, prompt, "fixed-tree", draft)
        assert drafted.token_ids == expected, config
        accepted += drafted.stats.accepted
    assert accepted > 100


def test_an_old_encoder_decoder_keeps_its_keys_in_config_json(tmp_path):
    model = seq2seq("bart", tmp_path / "bart")
    Path("bart/generation_config.json").unlink()
    keys = {"no_repeat_ngram_size": 2, "min_length": 6, "max_length": 14, "forced_bos_token_id": 3}
    keys |= {"forced_eos_token_id": END, "encoder_no_repeat_ngram_size": 1}
    folder = altered(tmp_path / "bart", tmp_path, **keys, num_beams=4, top_k=50, do_sample=False)
    with pytest.raises(ForerunError, match=r"num_beams is 4.*--temperature 0"):
        as_a_command(folder, PROMPT)
    output = as_a_command(folder, PROMPT, "draft-model", "bart", temperature=0)
    assert output.token_ids == transformers_answer(model, PROMPT, **keys, decoder_start_token_id=END + 1).tolist()
    assert (len(output.token_ids), output.token_ids[-1], output.finish_reason) == (13, END, "length")
    assert for_server(Model(folder).generation_config, {}) == Sampling(min_tokens=5, max_tokens=13)


@pytest.mark.parametrize(
    "keys",
    [{"language": "French"}, {"language": "<|de|>", "task": "translate"}, {"forced_decoder_ids": [[1, 251], [2, 255]]}],
)
def test_whisper_takes_the_language_and_task_of_its_config(whisper, keys):  # noqa: F811
    model, extractor = whisper
    path = Path("whisper/generation_config.json")
    tasks = {"task_to_id": {"transcribe": 253, "translate": 255}}
    path.write_text(json.dumps(json.loads(path.read_text()) | tasks | keys))
    model.generation_config = transformers.GenerationConfig.from_pretrained("whisper")
    soundfile.write("said.wav", chirp(16000), 16000, "FLOAT")
    features = extractor(chirp(16000), sampling_rate=16000, return_tensors="pt").input_features
    expected = model.generate(features, max_new_tokens=9, return_dict_in_generate=True).sequences[0, 1:].tolist()
    assert Engine("whisper", "off").generate(Path("said.wav"), GREEDY).token_ids == expected


def test_bans_and_stop_strings_hold_in_the_library_too(target, tmp_path):
    folder = configured(target, tmp_path, suppress_tokens=[97], stop_strings=["bbb"], temperature=0.1, max_new_tokens=1)
    engine, liking = Engine(folder), {97: 100, 98: 50}
    assert engine.generate("x", Sampling(logit_bias=liking, stop="z")).token_ids == [98] * 3
    assert engine.generate("x", Sampling(logit_bias=liking, regex="[ab]{5}")).text == "bbbbb"
    with pytest.raises(ForerunError, match="generation config bans every token that the grammar allows"):
        engine.generate("x", Sampling(regex="a"))


def test_a_grammar_may_repeat_an_ngram(target, tmp_path):
    engine = Engine(configured(target, tmp_path, no_repeat_ngram_size=2))
    assert engine.generate("x", Sampling(regex="ababab")).text == "ababab"


@pytest.mark.parametrize(
    ("keys", "on_the_device"),
    [({"begin_suppress_tokens": [98], "suppress_tokens": [97]}, True), ({"bad_words_ids": [[97, 97]]}, False)],
)
def test_the_device_applies_a_rule_or_leaves_it_to_the_host(target, device, tmp_path, keys, on_the_device):  # noqa: F811
    folder = configured(target, tmp_path, **keys)
    sampling = Sampling(temperature=0, max_tokens=8, logit_bias={97: 100, 98: 50})
    engine = on(device, folder, "off")
    assert engine.generate("x", sampling).token_ids == Engine(folder, "off").generate("x", sampling).token_ids
    assert ("stayed on the device" in engine.explain()) == on_the_device


@pytest.mark.parametrize("key", UNSUPPORTED)
def test_what_forerun_lacks_is_refused_by_name(key):
    with pytest.raises(ForerunError, match=key):
        parse_rules({key: 2}, VOCABULARY, frozenset())


def test_a_refusal_stops_the_target_from_loading_but_not_a_draft_model(target, tmp_path):
    guided = configured(target, tmp_path, guidance_scale=1.5)
    with pytest.raises(ForerunError, match=r"guidance_scale.*remove that key"):
        Engine(guided)
    assert Engine(target, "draft-model", guided).generate("x", GREEDY).stats.accepted


@pytest.mark.parametrize("key", defaults.MISSING_SAMPLERS)
def test_a_missing_sampler_is_refused_only_when_sampling(key):
    with pytest.raises(ForerunError, match=key):
        from_generation_config({key: 0.1, "do_sample": True}, {})
    assert from_generation_config({key: 0.1, "do_sample": True}, {"temperature": 0}).temperature == 0
    assert from_generation_config({key: 0, "do_sample": True}, {}).temperature == 1


def test_a_default_gives_way_to_an_option():
    config = {"min_new_tokens": 10, "max_new_tokens": 20, "top_k": -1}
    assert from_generation_config(config, {"max_tokens": 3}) == Sampling(min_tokens=3, max_tokens=3, top_k=0)
    assert from_generation_config(config, {"min_tokens": 30}) == Sampling(min_tokens=30, max_tokens=30, top_k=0)
    assert with_options(for_server(config, {}), {"max_tokens": 1}) == Sampling(min_tokens=1, max_tokens=1, top_k=0)
    with pytest.raises(ForerunError, match="must not exceed"):
        with_options(Sampling(), {"max_tokens": 1, "min_tokens": 2})


@pytest.mark.parametrize("window", [0, 3, -1])
def test_a_gguf_suppresses_tokens_and_limits_its_penalty_to_a_window(target, draft, tmp_path, window):
    model, text = reference(target), list(PROMPT)
    liking = dict.fromkeys(b"abcdef", 30)
    for _ in range(12):
        logits = reference_logits(model, text)[-1]
        logits[list(liking)] += 30
        logits[97] = -np.inf
        recent = {0: [], 3: text[-3:], -1: text}[window]
        logits[recent] = np.where(logits[recent] > 0, logits[recent] / 2, logits[recent] * 2)
        text.append(int(logits.argmax()))
    header = {"general.sampling.penalty_repeat": 2.0, "general.sampling.penalty_last_n": window}
    path = write_gguf(target, tmp_path / "model.gguf", **header, **{"tokenizer.ggml.suppress_tokens": [97, 9999]})
    output = as_a_command(path, PROMPT, "fixed-tree", draft, max_tokens=12, logit_bias=liking)
    assert output.token_ids == text[len(PROMPT) :]


def test_the_other_sampling_keys_of_a_gguf():
    def sampling(**keys):
        header = {f"general.sampling.{key}": value for key, value in keys.items()}
        return from_generation_config(as_generation_config(header), {})

    usual = "penalties;dry;top_n_sigma;top_k;typ_p;top_p;min_p;xtc;temperature"
    off = {"sequence": usual, "mirostat": 0, "mirostat_tau": 5.0, "xtc_probability": 0.0, "xtc_threshold": 0.1}
    expected = Sampling(temperature=0.5, top_k=0, top_p=0.75, min_p=0.25)
    assert sampling(temp=0.5, top_k=-1, top_p=0.75, min_p=0.25, **off) == expected
    assert sampling(temp=-1.0, penalty_repeat=2.0, sequence="temperature") == Sampling(temperature=0)
    for key, value in {"mirostat": 2, "xtc_probability": 0.5, "sequence": "temperature;top_k"}.items():
        with pytest.raises(ForerunError, match=key):
            sampling(temp=0.5, **{key: value})


scalars = st.none() | st.booleans() | st.integers(-2, 9) | st.integers() | st.floats() | st.text(max_size=2)
values = st.recursive(scalars | st.just(-(10**400)), lambda inner: st.lists(inner, max_size=3), max_leaves=6)


@given(st.dictionaries(st.sampled_from([*ACTED_ON, "do_sample", "penalty_last_n"]), values, max_size=2))
def test_any_generation_config_gives_a_token_or_our_error(config):
    with suppress(ForerunError):
        assert isinstance(from_generation_config(config, {}), Sampling)
    with suppress(ForerunError):
        tokens = [1]
        rules = logit_rules_for(parse_rules(config, 8, frozenset([7])), ModelInput(tokens), 9, has_grammar=False)
        sampler = Sampler(Sampling(repetition_penalty=2), tokens, 8, [7], rules=rules)
        for branch in [(), (1,), (1, 2, 1)]:
            assert math.isclose(sampler.law(np.zeros(8, np.float32), branch).sum(), 1)
