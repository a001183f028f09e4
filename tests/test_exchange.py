"""Published checkpoints, against their formats' definitions and against the speculators package."""

import functools
import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import safetensors.torch
import torch
import transformers
from drafters import assert_logits_match, edit_json, logits_in_the_engine, states_by_transformers, tensors_of
from engines import open_models
from tiny import VOCABULARY, reference
from torch.nn import functional
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from forerun import Engine, ForerunError
from forerun.models.drafters.record import Record, Target
from forerun.training.students.starts import continued_student

WIDTH = 48
LAYER = {"hidden_size": WIDTH, "intermediate_size": 80, "num_attention_heads": 4, "num_key_value_heads": 2}
LAYER |= {"vocab_size": VOCABULARY, "max_position_embeddings": 512, "head_dim": 12}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def speculators(monkeypatch):
    for name in ("datasets", "hs_connectors"):  # it imports these for its own training data
        monkeypatch.setitem(sys.modules, name, MagicMock())
    return __import__("speculators") if os.environ.get("CI") else pytest.importorskip("speculators")


def shaken(module):
    for weight in module.parameters():
        weight.copy_(torch.randn_like(weight) * 0.2 + (weight.ndim == 1))
    return module


def write(config, tensors, name="model.safetensors"):
    (folder := Path("published")).mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    (safetensors.torch.save_file if name.endswith("safetensors") else torch.save)(tensors, folder / name)
    return folder


def named(prefix, module):
    return {f"{prefix}.{name}": tensor for name, tensor in module.state_dict().items()}


def through(layers, rotary, rows, mask):
    for layer in layers:
        turns = rotary(rows, torch.arange(len(rows))[None])
        rows = layer(rows[None], attention_mask=mask[None, None], position_embeddings=turns)[0]
    return rows


def causal(length):
    return torch.full((length, length), -torch.inf).triu(1)


@pytest.mark.parametrize(
    ("depth", "file"), [(1, "pytorch_model.bin"), (1, "model.safetensors"), (2, "model.safetensors")]
)
def test_eagle(deep, depth, file):
    """Its config is any Llama's, a bias is there unless it says otherwise, and layer 0 has no norm in front."""
    config = transformers.LlamaConfig(**LAYER, num_hidden_layers=depth, attn_implementation="eager")
    layers = shaken(torch.nn.ModuleList(llama.LlamaDecoderLayer(config, n) for n in range(depth)))
    layers[0].input_layernorm, fc, target = (
        torch.nn.Identity(),
        shaken(torch.nn.Linear(2 * WIDTH, WIDTH)),
        reference(deep),
    )
    tensors = named("layers", layers) | named("fc", fc) | named("embed_tokens", target.model.embed_tokens)
    name = "LlamaForCausalLM" if depth == 1 else "EagleLlamaForCausalLM"
    folder = write({**LAYER, "model_type": "llama", "num_hidden_layers": depth, "architectures": [name]}, tensors, file)
    text, seen = logits_in_the_engine(deep, folder, 3)
    final = states_by_transformers(deep, text)[-1]

    def expected(root, depth):
        states = final[:root]
        for level in range(depth + 1):
            rows = fc(torch.cat([target.model.embed_tokens(torch.tensor(text[1 : root + level + 1])), states], 1))
            states = torch.cat(
                [states, through(layers, llama.LlamaRotaryEmbedding(config), rows, causal(len(rows)))[-1:]]
            )
        return target.lm_head(states[-1])

    assert_logits_match(seen, expected)


def test_fspad(deep):
    """The token gates the state on the way in, and on the way out the state and the logits part."""
    config, target = transformers.LlamaConfig(**LAYER, attn_implementation="eager"), reference(deep)
    layer, sampler, fc = llama.LlamaDecoderLayer(config, 0), llama.LlamaMLP(config), torch.nn.Linear(2 * WIDTH, WIDTH)
    layer.mlp.down_proj, sampler.norm = torch.nn.Linear(80, 2 * WIDTH, bias=False), llama.LlamaRMSNorm(WIDTH)
    del layer.input_layernorm
    tensors = named("layers.0", shaken(layer)) | named("sampler", shaken(sampler)) | named("fc", shaken(fc))
    settings = {"model_type": "llama", "num_hidden_layers": 1, "architectures": ["EagleLlamaForCausalLM"]}
    folder = write({**LAYER, **settings, "feature_sampler": True}, tensors)
    text, seen = logits_in_the_engine(deep, folder, 3)
    final = states_by_transformers(deep, text)[-1]

    def expected(root, depth):
        states = final[:root]
        for level in range(depth + 1):
            tokens = target.model.embed_tokens(torch.tensor(text[1 : root + level + 1]))
            rows = fc(torch.cat([tokens, states], 1))
            gates = functional.silu(sampler.gate_proj(functional.rms_norm(tokens, [WIDTH], eps=1e-6)))
            rows = (rows + sampler.down_proj(gates * sampler.up_proj(sampler.norm(rows))))[None]
            turns = llama.LlamaRotaryEmbedding(config)(rows, torch.arange(rows.shape[1])[None])
            row = (rows + layer.self_attn(rows, turns, causal(rows.shape[1]))[0])[0, -1]
            to_state, to_head = layer.mlp(layer.post_attention_layernorm(row)).chunk(2)
            states = torch.cat([states, (row + to_state)[None]])
        return target.lm_head(row + to_head)

    assert_logits_match(seen, expected)


@pytest.mark.parametrize("form", ["original", "vllm"])
def test_medusa(deep, form):
    blocks = shaken(torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(6)))
    heads, tensors, kept = (
        torch.randn(3, VOCABULARY, WIDTH),
        {},
        slice(None) if form == "original" else slice(7, 200, 3),
    )
    for head in range(3):
        tensors[f"{head}.2.weight" if form == "original" else f"lm_heads.{head}.weight"] = heads[head, kept]
        for block in range(2):
            name = f"{head}.{block}.linear" if form == "original" else f"blocks.{head}.layers.{block}"
            tensors |= named(name, blocks[2 * head + block])
    if form == "original":  # its config understates the heads, as Vicuna's does
        folder = write({"medusa_num_heads": 2, "medusa_num_layers": 2}, tensors, "medusa_lm_head.pt")
    else:
        config = {"model_type": "medusa", "num_heads": 3, "num_hidden_layers": 2, "medusa_fc_bias": True}
        folder = write(config, tensors | {"token_map": torch.arange(VOCABULARY)[kept]})
    text, seen = logits_in_the_engine(deep, folder, 3)
    final = states_by_transformers(deep, text)[-1]

    def expected(root, depth):
        state = final[root - 1]
        for block in blocks[2 * depth : 2 * depth + 2]:
            state = state + functional.silu(block(state))
        return heads[depth, kept] @ state

    assert_logits_match(seen, expected)
    assert open_models(deep, draft=folder).named_draft.trained.vocabulary.tolist() == list(range(VOCABULARY))[kept]


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 400}


def write_dflash(target, settings):
    """Returns the folder, and a function that gives the definition's logits for a text and for each layer's mask."""
    config = transformers.Qwen3Config(**LAYER, num_hidden_layers=2, attn_implementation="eager")
    layers, model = shaken(torch.nn.ModuleList(qwen3.Qwen3DecoderLayer(config, n) for n in range(2))), reference(target)
    fc, norms = shaken(torch.nn.Linear(2 * WIDTH, WIDTH, bias=False)), [shaken(qwen3.Qwen3RMSNorm(WIDTH)) for _ in "ab"]
    own = {"architectures": ["DFlashDraftModel"], "block_size": 4, "num_target_layers": 7, "num_hidden_layers": 2}
    nested = {"mask_token_id": 200, "target_layer_ids": [1, 4], **settings.get("dflash_config", {})}
    tensors = named("layers", layers) | named("fc", fc) | named("hidden_norm", norms[0]) | named("norm", norms[1])
    folder = write({**LAYER, "model_type": "qwen3", **own, **settings, "dflash_config": nested}, tensors)

    def definition(text, causal_layers, first_window=1000, scale=1):
        states = states_by_transformers(target, text)
        context = norms[0](fc(torch.cat([states[2], states[5]], 1)))

        @functools.cache
        def logits(root):
            block = model.model.embed_tokens(torch.tensor([text[root], 200, 200, 200]))
            for layer, is_causal, window in zip(layers, causal_layers, (first_window, 1000), strict=True):
                rows = torch.cat([context[:root], layer.input_layernorm(block)])[None]
                turns = qwen3.Qwen3RotaryEmbedding(config)(rows, torch.arange(root + 4)[None])
                mask = torch.full((root + 4, root + 4), -torch.inf).tril(-window)
                mask = mask + causal(root + 4) if is_causal else mask
                block = block + layer.self_attn(rows, turns, mask[None, None])[0][0, root:]
                block = block + layer.mlp(layer.post_attention_layernorm(block))
            return scale * model.lm_head(norms[1](block[1:]))

        return lambda root, depth: logits(root)[depth]

    return folder, definition


@pytest.mark.parametrize(
    ("backend", "settings", "causal_layers"),
    [
        ("native", {}, [False, False]),
        ("torch", {}, [False, False]),
        ("native", SLIDING | {"sliding_window": 9}, [True, False]),
        ("torch", SLIDING | {"sliding_window": 9}, [True, False]),
        ("native", SLIDING | {"use_sliding_window": False, "sliding_window": 9}, [True, False]),
        ("native", SLIDING | {"is_causal": False, "dflash_config": {"causal": True}}, [False, False]),
        ("native", SLIDING | {"dflash_config": {"causal": False}}, [False, False]),
        ("native", SLIDING | {"sliding_window_non_causal": True}, [False, False]),
        ("native", {"is_causal": True}, [True, True]),
        ("native", {"dflash_config": {"causal": True}, "logit_scale": 3}, [True, True]),
        (
            "native",
            {"dflash_config": {"target_layer_ids": None}, "eagle_aux_hidden_state_layer_ids": [2, 5]},
            [False, False],
        ),
    ],
    ids=str,
)
def test_dflash(deep, backend, settings, causal_layers):
    """Its ids count a layer's output, and the text skips the layers' norms."""
    folder, definition = write_dflash(deep, settings)
    text, seen = logits_in_the_engine(deep, folder, 3, backend)
    window, scale = settings.get("sliding_window", 1000), settings.get("logit_scale", 1)
    assert_logits_match(seen, definition(text, causal_layers, window, scale))


def mark_as_version_1(folder, target):
    Record("trained", Target.of(open_models(target).model), version=1).write(folder)


def trained_further(target, folder):
    """Saves the drafter as a run that starts from it does."""
    models = open_models(target, draft=folder)
    models.load_target()
    student = continued_student(models.named_draft.trained, models.model, models.loader, torch.empty(0))
    (out := Path("further")).mkdir()
    student.save(out, Record("", Target.of(models.model)))
    return out


def test_a_dflash_of_version_1_stays_bidirectional(deep):
    ignored = {"is_causal": True, "dflash_config": {"causal": True, "output_multiplier": 2}}
    folder, definition = write_dflash(deep, SLIDING | ignored)
    mark_as_version_1(folder, deep)
    text, seen = logits_in_the_engine(deep, folder, 3)
    assert_logits_match(seen, definition(text, [False, False]))
    _, seen = logits_in_the_engine(deep, trained_further(deep, folder), 3)
    assert_logits_match(seen, definition(text, [False, False]), tolerance=0.2)  # it is saved in bfloat16


def test_a_borrowed_head_keeps_its_scale_through_training(deep):
    folder, definition = write_dflash(deep, {"logit_scale": 3})
    text, seen = logits_in_the_engine(deep, trained_further(deep, folder), 3)
    assert_logits_match(seen, definition(text, [False, False], scale=3), tolerance=0.2)


@pytest.mark.parametrize(
    ("settings", "version", "normed_head", "passes_on_normed"),
    [
        ({}, None, True, False),
        ({"norm_output": False}, None, True, False),
        ({"norm_output": True}, None, True, True),
        ({"model_type": "phi3"}, None, True, False),
        ({"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False}, None, True, False),
        ({"norm_output": False}, 1, False, False),
        ({"norm_output": True}, 1, True, False),
    ],
    ids=str,
)
def test_the_eagle3_of_specforge(deep, settings, version, normed_head, passes_on_normed):
    """Its layer is Llama's, with twice the inputs. In version 1, norm_output said whether the head has a norm."""
    config, target = transformers.LlamaConfig(**LAYER, attn_implementation="eager"), reference(deep)
    layer, fc = llama.LlamaDecoderLayer(config, 0), torch.nn.Linear(3 * WIDTH, WIDTH, bias=False)
    for name in ("q_proj", "k_proj", "v_proj"):
        setattr(layer.self_attn, name, torch.nn.Linear(2 * WIDTH, getattr(layer.self_attn, name).out_features, False))
    layer.hidden_norm, norm = llama.LlamaRMSNorm(WIDTH), llama.LlamaRMSNorm(WIDTH)
    tensors = named("midlayer", shaken(layer)) | named("fc", shaken(fc)) | named("norm", shaken(norm))
    own = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "num_hidden_layers": 1}
    folder = write({**LAYER, **own, **settings}, tensors | named("lm_head", target.lm_head))
    if version:
        mark_as_version_1(folder, deep)
    text, seen = logits_in_the_engine(deep, folder, 3)
    fused = fc(torch.cat(states_by_transformers(deep, text)[2:5], 1))

    def expected(root, depth):
        states = fused[:root]
        for level in range(depth + 1):
            tokens = target.model.embed_tokens(torch.tensor(text[1 : root + level + 1]))
            both = torch.cat([layer.input_layernorm(tokens), layer.hidden_norm(states)], 1)[None]
            turns = llama.LlamaRotaryEmbedding(config)(both, torch.arange(len(states))[None])
            row = states[-1] + layer.self_attn(both, turns, causal(len(states)))[0][0, -1]
            row = row + layer.mlp(layer.post_attention_layernorm(row))
            states = torch.cat([states, (norm(row) if passes_on_normed else row)[None]])
        return target.lm_head(norm(row) if normed_head else row)

    assert_logits_match(seen, expected, tolerance=5e-3)


def logits_by_speculators(model, target, text):
    """By the root's position and the depth."""
    states, rounds = states_by_transformers(target, text), []
    fused = torch.cat([states[tap] for tap in model.config.eagle_aux_hidden_state_layer_ids], 1)
    with model.lm_head.register_forward_hook(lambda module, given, logits: rounds.append(logits[0])):
        model(fused[None, :-1], torch.tensor([text[1:]]), torch.zeros(1, len(text) - 1, dtype=torch.long), ttt_steps=3)
    return lambda root, depth: rounds[depth][root - 1]


def test_speculators_loads_our_eagle3_and_gives_the_same_logits(deep, trained, speculators):
    from speculators.convert.eagle.eagle3_converter import Eagle3Converter

    folder = trained("eagle3", "--vocabulary", "100")
    Eagle3Converter().convert(folder, "converted", str(deep), validate=False)
    config = speculators.SpeculatorModelConfig.from_pretrained("converted")
    config.transformer_layer_config._attn_implementation = "eager"
    model = speculators.SpeculatorModel.from_pretrained("converted", config=config, dtype=torch.float32)
    model.embed_tokens.weight.copy_(reference(deep).model.embed_tokens.weight)  # as vLLM lends the target's
    text, seen = logits_in_the_engine(deep, folder, 3)
    assert_logits_match(seen, logits_by_speculators(model, deep, text))
    ours = open_models(deep, draft=folder).named_draft.trained.vocabulary.tolist()
    assert (torch.arange(100) + model.d2t).tolist() == model.t2d.nonzero()[:, 0].tolist() == ours


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_before_residual": False},
        {"norm_before_residual": True, "norm_before_fc": True, "eagle_aux_hidden_state_layer_ids": [0, 1, 6]},
        {"fc_norm": True, "norm_output": True, "family": "Qwen3", "layers": 2},
    ],
    ids=str,
)
def test_we_load_the_eagle3_of_speculators(deep, speculators, settings):
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    settings = {"eagle_aux_hidden_state_layer_ids": [2, 3, 4], **settings}
    family = getattr(transformers, settings.pop("family", "Llama") + "Config")
    layer = family(**LAYER, num_hidden_layers=settings.pop("layers", 1), rope_theta=500.0, attn_implementation="eager")
    about = speculators.SpeculatorsConfig(
        algorithm="eagle3",
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig(name_or_path=str(deep), architectures=["LlamaForCausalLM"]),
    )
    config = speculators.Eagle3SpeculatorConfig(
        transformer_layer_config=layer, speculators_config=about, draft_vocab_size=86, **settings
    )
    model, kept = shaken(speculators.Eagle3DraftModel(config)), torch.arange(0, VOCABULARY, 3)
    model.load_vocab_mappings(torch.isin(torch.arange(VOCABULARY), kept), kept - torch.arange(86))
    model.save_pretrained("theirs")
    text, seen = logits_in_the_engine(deep, "theirs", 3)
    assert_logits_match(seen, logits_by_speculators(model, deep, text))
    assert open_models(deep, draft="theirs").named_draft.trained.vocabulary.tolist() == kept.tolist()


def test_our_eagle3_has_the_form_that_vllm_and_sglang_read(trained):
    folder = trained("eagle3", "--vocabulary", "100")
    config, tensors = json.loads((folder / "config.json").read_text()), tensors_of(folder)
    layer = [f"self_attn.{own}_proj" for own in "qkvo"] + [f"mlp.{own}_proj" for own in ("gate", "up", "down")]
    layer += ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    weights = [f"{name}.weight" for name in ("fc", "norm", "lm_head", *(f"midlayer.{own}" for own in layer))]
    assert tensors.keys() == {"d2t", "t2d", *weights}
    assert (tensors["d2t"].dtype, tensors["t2d"].dtype, len(tensors["t2d"])) == (torch.int64, torch.bool, VOCABULARY)
    assert (config["architectures"], config["model_type"]) == (["LlamaForCausalLMEagle3"], "llama")
    assert (config["eagle_aux_hidden_state_layer_ids"], config["norm_before_residual"]) == ([2, 3, 4], False)
    assert not config.keys() & {"norm_output", "target_hidden_size"} and config["max_position_embeddings"] == 512


def test_each_form_of_eagle3_names_its_layers_in_its_own_way(deep, trained):
    ours = trained("eagle3")
    config = json.loads((ours / "config.json").read_text())
    del config["eagle_aux_hidden_state_layer_ids"], config["rope_theta"]
    for changes, taps in (
        ({"architectures": ["LlamaForCausalLM"]}, [2, 3, 4]),
        ({"sliding_window": 131072, "use_sliding_window": False}, [2, 3, 4]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 5]}}, [1, 3, 6]),
        ({"eagle_aux_hidden_state_layer_ids": [0, 2, 7]}, [0, 2, 8]),
    ):
        network = open_models(deep, draft=write(config | changes, tensors_of(ours))).named_draft.trained.network
        assert network.taps == taps and not network.norms_state and network.norms_head_input


class Hostile:
    def __reduce__(self):
        return Path("ran").touch, ()


def test_a_pickle_runs_no_code(deep):
    folder = write({"medusa_num_heads": 1}, {}, "medusa_lm_head.pt")
    torch.save({"0.1.weight": Hostile()}, folder / "medusa_lm_head.pt")
    with pytest.raises(ForerunError, match="not a file of plain tensors"):
        Engine(deep, draft=folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("file", "changes", "cause"),
    [
        ("config.json", {"intermediate_size": 64}, "has shape"),
        ("config.json", {"hidden_size": 96}, "width 96"),
        ("config.json", {"vocab_size": 32000}, "32000 tokens"),
        ("config.json", {"eagle_aux_hidden_state_layer_ids": [2, 14, 25]}, "the target has 7"),
        ("config.json", {"eagle_aux_hidden_state_layer_ids": "2"}, "list of whole numbers"),
        ("config.json", {"fc_norm": True}, "fc_norm.0.weight is missing"),
        ("config.json", {"speculators_model_type": "mtp", "transformer_layer_config": {}}, "not supported"),
        ("config.json", {"is_causal": False}, "is_causal = False is not supported"),
        ("config.json", {"final_logit_softcapping": 30}, "final_logit_softcapping = 30 is not supported"),
        ("config.json", {"rope_is_neox_style": False}, "rope_is_neox_style = False is not supported"),
        ("config.json", {"eagle_config": {"parallel_draft_step": 4}}, "eagle_config.parallel_draft_step = 4"),
        ("config.json", {"eagle_config": {"new_trick": 1}}, "eagle_config.new_trick = 1"),
        ("config.json", {"eagle_config": {"norm_before_fc": True}}, "input_norm.weight is missing"),
        ("config.json", {"layer_types": ["sliding_attention"]}, "needs a sliding_window"),
        ("forerun.json", {"version": 3}, "upgrade Forerun"),
        ("forerun.json", {"target": None}, "damaged"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(deep, trained, file, changes, cause):
    folder = Path(shutil.copytree(trained("eagle3"), "copy"))
    edit_json(folder / file, **changes)
    with pytest.raises(ForerunError, match=cause):
        Engine(deep, draft=folder)


@pytest.mark.parametrize(
    ("added", "removed", "cause"),
    [
        (["lm_head.bias"], [], "lm_head.bias has no place"),
        (["proj.0.weight"], [], "proj.0.weight has no place"),
        (["rotary_gate.weight"], [], "rotary_gate.weight has no place"),
        (["layers.0.hidden_norm.weight"], [], "under two names"),
        ([], ["d2t", "t2d"], "no d2t or token_map says which"),
    ],
    ids=str,
)
def test_every_tensor_is_used_or_refused(deep, trained, added, removed, cause):
    ours = trained("eagle3", "--vocabulary", "100")
    tensors = {name: tensor for name, tensor in tensors_of(ours).items() if name not in removed}
    folder = write(json.loads((ours / "config.json").read_text()), tensors | dict.fromkeys(added, torch.ones(WIDTH)))
    with pytest.raises(ForerunError, match=cause):
        Engine(deep, draft=folder)


def test_t2d_alone_gives_the_vocabulary(deep, trained):
    ours = trained("eagle3", "--vocabulary", "100")
    tensors = tensors_of(ours)
    expected = tensors.pop("d2t") + torch.arange(100)
    folder = write(json.loads((ours / "config.json").read_text()), tensors)
    assert open_models(deep, draft=folder).named_draft.trained.vocabulary.tolist() == expected.tolist()


def test_a_mask_embedding_in_a_file_is_refused(deep):
    folder, _ = write_dflash(deep, {})
    (folder / "mask_embedding.pt").touch()
    with pytest.raises(ForerunError, match=r"mask_embedding\.pt is not supported"):
        Engine(deep, draft=folder)
