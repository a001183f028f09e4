"""Checkpoints as other tools write them: each gives transformers' logits, or is refused by name."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from engines import load_target, open_models
from safetensors.torch import load_file, save_file
from tiny import REAL_MODEL, VOCABULARY, altered, chain_logits, of_family, reference, reference_logits

from forerun import Engine, ForerunError, Sampling
from forerun.backends.torch import attention
from forerun.models.model import Model

TOKENS = np.random.default_rng(0).integers(0, 256, 40).tolist()
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
BACKENDS = pytest.mark.parametrize("backend", ["native", "torch"])


def load(folder, **options):
    return load_target(folder, threads=1, memory="1MB", **options)


def check_logits(folder, expected=None, tokens=TOKENS, **options):
    """`expected` is a model of transformers, by default the one in the same folder."""
    backend = load(folder, **options)
    wanted = reference_logits(expected or reference(folder), tokens)
    np.testing.assert_allclose(chain_logits(backend, tokens), wanted, atol=2e-3)
    return backend


def rewrite(folder, change, filename="model.safetensors"):
    save_file(change(load_file(folder / filename)), folder / filename, {"format": "pt"})
    return folder


@pytest.fixture
def copy(target, tmp_path):
    return altered(target, tmp_path)


@pytest.fixture
def tied(tiny, tmp_path):
    return altered(tiny(tie_word_embeddings=True), tmp_path)


@BACKENDS
def test_a_head_that_differs_overrules_a_config_that_says_tied(tied, backend, monkeypatch):
    monkeypatch.setattr("forerun.models.tensor_names._COMPARED_BYTES", 1000)

    def with_head(tensors):
        head = tensors[EMBEDDINGS].clone()
        head[-1] += 1  # as after training one added token
        return tensors | {HEAD: head}

    check_logits(rewrite(tied, with_head), backend=backend)


@pytest.mark.parametrize("keeps_embeddings", [False, True])
def test_a_tied_model_that_stores_its_head_holds_one_matrix(tied, keeps_embeddings):
    usual_bytes = load(tied).weight_bytes

    def with_head(tensors):
        tensors[HEAD] = tensors[EMBEDDINGS].clone() if keeps_embeddings else tensors.pop(EMBEDDINGS)
        return tensors

    assert check_logits(rewrite(tied, with_head)).weight_bytes == usual_bytes


@BACKENDS
def test_tensors_without_the_prefix(tied, backend):
    rewrite(tied, lambda tensors: {name.removeprefix("model."): tensor for name, tensor in tensors.items()})
    check_logits(tied, backend=backend)


@BACKENDS
def test_a_value_head_is_harmless_and_an_unknown_tensor_is_not(copy, target, backend):
    rewrite(copy, lambda tensors: tensors | {"v_head.summary.weight": torch.ones(1, 48)})
    check_logits(copy, reference(target), backend=backend)
    rewrite(copy, lambda tensors: tensors | {"model.layers.0.self_attn.q_norm.weight": torch.ones(12)})
    with pytest.raises(ForerunError, match=r"q_norm\.weight' has no place"):
        load(copy, backend=backend)


@BACKENDS
def test_a_tensor_that_two_shards_disagree_on_is_refused(tiny, tmp_path, backend):
    folder = altered(tiny(shard="40kB"), tmp_path)
    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    embeddings = load_file(folder / shards[EMBEDDINGS])[EMBEDDINGS]
    rewrite(folder, lambda tensors: tensors | {EMBEDDINGS: embeddings}, shards[HEAD])
    check_logits(folder, backend=backend)
    rewrite(folder, lambda tensors: tensors | {EMBEDDINGS: 2 * embeddings}, shards[HEAD])
    with pytest.raises(ForerunError, match=f"a second, different '{EMBEDDINGS}'"):
        load(folder, backend=backend)


def in_fp8(tensors, scale_name, scale_shape):
    """Also changes `tensors` to the values that the result stands for."""
    quantised = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().max() / 400
        quantised[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
        quantised[name.replace(".weight", f".{scale_name}")] = scale.reshape(scale_shape)
        tensors[name] = quantised[name].float() * scale
    return quantised


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "quant_method 'modelopt'"),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "weight_scale"),
        (None, "weight_scale' has no place"),
    ],
)
def test_fp8_weights_never_run_without_their_scales(target, tmp_path, settings, cause):
    folder = altered(target, tmp_path, quantization_config=settings)
    rewrite(folder, lambda tensors: in_fp8(tensors, "weight_scale", ()))
    with pytest.raises(ForerunError, match=cause):
        load(folder, backend="torch")


def test_fp8_weights_that_transformers_can_scale_are_scaled(target, tmp_path):
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    folder, model = altered(target, tmp_path, quantization_config=settings), reference(target)
    values = model.state_dict()
    save_file(in_fp8(values, "weight_scale_inv", (1, 1)), folder / "model.safetensors", {"format": "pt"})
    model.load_state_dict(values)
    check_logits(folder, model, weights="f32")


@BACKENDS
def test_the_weights_that_a_config_names_are_loaded(target, draft, tmp_path, backend):
    folder = altered(target, tmp_path, transformers_weights="tuned.safetensors")
    shutil.copy(draft / "model.safetensors", folder / "tuned.safetensors")
    check_logits(folder, reference(draft), backend=backend)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"model_type": "gpt2", "is_causal": False}, "is_causal"),
        ({"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}}, "use_bidirectional"),
        ({"transformers_weights": "adapter_model.bin"}, "transformers_weights"),
        ({"transformers_weights": "../model.safetensors"}, "transformers_weights"),
        ({"transformers_weights": "absent.safetensors"}, "has no absent.safetensors"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
    ],
)
def test_a_config_that_no_back_end_can_honour_is_refused(target, tmp_path, changes, cause):
    with pytest.raises(ForerunError, match=cause):
        load(altered(target, tmp_path, **changes))


@BACKENDS
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Gemma 3", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "rope_local_base_freq": 50.0}),
        ("Gemma 2", {"layer_types": None, "sliding_window_pattern": 1}),
        ("SmolLM3", {"layer_types": ["sliding_attention"] * 4, "sliding_window": 16, "use_sliding_window": False}),
        ("Phi-3", {"layer_types": ["full_attention"] * 2}),
    ],
)
def test_keys_that_overlap_mean_what_they_do_to_transformers(tiny, tmp_path, name, changes, backend):
    folder = altered(of_family(tiny, name), tmp_path, **changes)
    if name == "Gemma 3":
        config = json.loads((folder / "config.json").read_text())
        config["rope_parameters"]["full_attention"]["rope_theta"] = 300.0
        (folder / "config.json").write_text(json.dumps(config))
    assert check_logits(folder, backend=backend).shapes == "trees"


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
@pytest.mark.parametrize(("kind", "context"), [("yarn", 64), ("linear", 64), ("dynamic", 16)])
def test_rope_scaling_extends_the_context_on_either_back_end(tiny, tmp_path, family, kind, context):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    folder = altered(tiny(family=family), tmp_path, max_position_embeddings=16, rope_parameters=rope)
    assert Model(folder).context == context
    if context > len(TOKENS):
        output = Engine(folder, "off", threads=1).generate(TOKENS, Sampling(temperature=0, max_tokens=1))
        assert output.token_ids == [reference_logits(reference(folder), TOKENS)[-1].argmax()]


def test_gemma_3_states_its_context_after_scaling(tiny, tmp_path):
    assert Model(of_family(tiny, "Gemma 3")).context == 512
    assert Model(altered(of_family(tiny, "Gemma 3"), tmp_path, hidden_activation="relu")).context == 512


@pytest.mark.real_model
def test_rounding_in_bf16_is_not_taken_for_a_fault():
    models = open_models(REAL_MODEL, backend="torch", threads=1, memory="8MB")
    assert (models.packed, models.load_target().shapes) == ("bf16", "trees")


def test_a_fault_in_bf16_is_not_taken_for_rounding(target, tiny, monkeypatch):
    assert load(target, backend="torch", weights="bf16").shapes == "trees"
    with pytest.raises(ForerunError, match="left to right"):
        load(tiny(family="bert"), weights="bf16")
    mix = attention.mix
    monkeypatch.setattr(attention, "mix", lambda query, sight, *others: mix(query, sight._replace(mask=None), *others))
    assert load(target, backend="torch", weights="bf16").shapes == "chains"


def adapt(base, folder, vocab_size=None, saves_embeddings="auto", **settings):
    """Writes a random adapter for the model in `base`. Returns the two together, not merged."""
    torch.manual_seed(0)
    model = reference(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    config = peft.LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | settings)
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for weights in model.parameters():
            weights += 0.1 * torch.randn_like(weights) * weights.requires_grad
    model.save_pretrained(folder, save_embedding_layers=saves_embeddings)
    return model


def test_an_adapter_beside_a_whole_model_adapts_that_model(target, copy, tmp_path):
    expected = adapt(target, copy)
    moved = altered(copy, tmp_path / "moved", "adapter_config.json", base_model_name_or_path="/where/it/was/trained")
    check_logits(moved, expected)
    with pytest.raises(ForerunError, match="an adapter is not supported by the native back end"):
        load(moved, backend="native")
    (moved / "adapter_model.safetensors").unlink()
    with pytest.raises(ForerunError, match=r"no adapter_model\.safetensors"):
        load(moved)


def test_an_adapter_with_a_config_and_no_other_weights_adapts_the_model_that_it_names(target, tmp_path):
    expected = adapt(target, tmp_path / "adapter")
    shutil.copy(target / "config.json", tmp_path / "adapter")
    check_logits(tmp_path / "adapter", expected)
    with pytest.raises(ForerunError, match="differs from its base model's in rope_parameters"):
        load(altered(tmp_path / "adapter", tmp_path, rope_parameters={"rope_type": "linear", "factor": 2.0}))


OWN_TEMPLATE = "<think>{{ messages[0].content }}"
OWN_SETTINGS = {"chat_template": OWN_TEMPLATE, "added_tokens_decoder": {VOCABULARY: {"content": "<think>"}}}


@pytest.mark.parametrize(
    ("filename", "content", "expected"),
    [
        ("chat_template.jinja", OWN_TEMPLATE, list(b"<think>a")),
        ("tokenizer_config.json", json.dumps(OWN_SETTINGS), [VOCABULARY, ord("a")]),
    ],
)
def test_an_adapter_without_a_tokenizer_json_keeps_its_own_template(target, tmp_path, filename, content, expected):
    adapt(target, tmp_path / "adapter")
    (tmp_path / "adapter" / filename).write_text(content)
    assert Model(tmp_path / "adapter").tokenizer.encode([{"role": "user", "content": "a"}]) == expected


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"vocab_size": VOCABULARY + 3},
        {"vocab_size": VOCABULARY + 3, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"vocab_size": VOCABULARY + 3, "trainable_token_indices": [VOCABULARY + 1]},
        {"vocab_size": VOCABULARY + 3, "target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["lm_head"]},
        {"vocab_size": VOCABULARY - 1, "use_dora": True, "use_rslora": True},
    ],
    ids=str,
)
def test_an_adapter_that_changes_the_embeddings_or_the_head(tiny, tmp_path, is_tied, settings):
    expected = adapt(tiny(tie_word_embeddings=True) if is_tied else tiny(), tmp_path / "adapter", **settings)
    check_logits(tmp_path / "adapter", expected, [*TOKENS, settings.get("vocab_size", VOCABULARY) - 2])


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("beside_base", [False, True])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda name: name.replace("base_model.model.", "module.", "lora_" in name), "does not fit.*q_proj.lora_A"),
        (lambda name: None if "layers.1" in name else name, "does not fit.*layers.1"),
        (lambda name: None if "lm_head" in name else name, "adds tokens, and lacks their rows"),
    ],
)
def test_an_adapter_that_would_be_applied_in_part_is_refused(target, copy, tmp_path, beside_base, change, cause):
    folder = copy if beside_base else tmp_path / "adapter"
    adapt(target, folder, VOCABULARY + 3)

    def renamed(tensors):
        return {change(name): tensor for name, tensor in tensors.items() if change(name)}

    with pytest.raises(ForerunError, match=cause):
        load(rewrite(folder, renamed, "adapter_model.safetensors"))


def test_an_adapter_that_cannot_be_honoured_is_refused(target, tmp_path):
    first = tmp_path / "first"
    adapt(target, first)
    with pytest.raises(ForerunError, match="'use_newer_scaling', which peft does not know"):
        load(altered(first, tmp_path / "newer", "adapter_config.json", use_newer_scaling=True))
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    peft.get_peft_model(reference(target), prompt).save_pretrained(tmp_path / "prompt")
    with pytest.raises(ForerunError, match="is a learned prompt"):
        load(tmp_path / "prompt")
    with pytest.raises(ForerunError, match="is an adapter too"):
        load(altered(first, tmp_path / "second", "adapter_config.json", base_model_name_or_path=str(first)))


def test_gemma_3_with_a_model_of_images_takes_its_head_from_the_outer_config(tiny, tmp_path):
    folder = altered(of_family(tiny, "Gemma 3"), tmp_path, final_logit_softcapping=2.0, tie_word_embeddings=False)
    sight = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = json.loads((folder / "config.json").read_text())
    config = transformers.Gemma3Config(
        text_config=text, vision_config=sight | {"image_size": 28}, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    check_logits(folder, model, backend="native")
