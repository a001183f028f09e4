"""Views of the target against transformers, and the policies that choose them."""

import json
import random
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import transformers
from drafters import ask_about_two_levels
from engines import (
    all_pages_free,
    drafter_of,
    load_target,
    models_of,
    open_models,
    rows_by_stage,
    run_queue_of,
)
from tiny import REAL_MODEL, Text, of_family, reference, result

from forerun import Engine, ForerunError, Recipe, Sampling
from forerun.backends.base import PassSpec, Rows, View
from forerun.backends.native.views import Views
from forerun.drafting.base import DraftQuery
from forerun.drafting.views.clasp import best_layers_to_skip
from forerun.drafting.views.search import SkipSearch
from forerun.nn.layers import Module
from forerun.recipes.catalogue import GROUPS
from forerun.recipes.named.method import best_first, chain, part

LAYERS = 6
TEXT = random.Random(0).choices(range(256), k=150)
LONG = Sampling(max_tokens=90, min_tokens=90, seed=1, temperature=0.7, logprobs=1)


@pytest.fixture(scope="module")
def deep(tiny):
    return tiny(num_hidden_layers=LAYERS, initializer_range=0.12)


@pytest.fixture(scope="module")
def idle(deep, tmp_path_factory):
    """Layers 2 and 4 do nothing."""
    return with_idle_layers(deep, tmp_path_factory.mktemp("idle"), (2, 4))


def with_idle_layers(source, folder, layers):
    model = reference(source)
    for layer in layers:
        model.model.layers[layer].self_attn.o_proj.weight.data *= 0
        model.model.layers[layer].mlp.down_proj.weight.data *= 0
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((source / name).read_bytes())
    return folder


def views_of(folder, view=None):
    models = open_models(folder)
    views = models.views()
    views.reserve(view or View())
    models.load_target()
    views.load(view or View())
    return views


def continued(model, skipped=(), change_cache=lambda layer: None, mask=None):
    """transformers' logits at the last tokens, after it has read the others as usual."""
    cache = transformers.DynamicCache()
    with torch.no_grad(), ExitStack() as hooks:
        model(torch.tensor([TEXT[:-3]]), cache=cache)
        for layer in cache.layers:
            change_cache(layer)
        for each in skipped:
            layer = model.model.layers[each // 2]
            silenced = layer.mlp.down_proj if each % 2 else layer.self_attn.o_proj
            hooks.enter_context(silenced.register_forward_hook(lambda _, given, out: out * 0))
        return model(torch.tensor([TEXT[-3:]]), cache=cache, attention_mask=mask).logits[0].numpy()


def through(views, view):
    with views.cache_of(TEXT[:-3], 3, "") as fork:
        return views.try_out([(fork, TEXT[-3:])], view)


@pytest.mark.parametrize("view", [View(frozenset([0, 3, 4, 5, 10])), View(frozenset([11])), View(exit=2)])
def test_skipping_matches_transformers(deep, view):
    skipped = view.skipped | set(range(2 * (view.exit or LAYERS), 2 * LAYERS))
    np.testing.assert_allclose(through(views_of(deep), view), continued(reference(deep), skipped), atol=2e-4)


def test_a_window_sees_the_first_page_and_the_last_ones(deep):
    mask = torch.ones(1, len(TEXT))
    mask[0, 32:96] = 0
    logits = through(views_of(deep), View(window=40))
    np.testing.assert_allclose(logits, continued(reference(deep), mask=mask), atol=2e-4)
    assert np.abs(logits - continued(reference(deep))).max() > 0.01


def test_the_coarse_cache_has_four_bits_by_channel_for_keys_and_by_token_for_values(tiny, instruction_set):
    def coarse(values, axis):
        low = values.amin(axis, keepdim=True)
        step = ((values.amax(axis, keepdim=True) - low) / 15).half().float()
        return ((values - low) / step).round().clamp(0, 15) * step + low.half().float()

    def change(layer):
        for page in (slice(first, first + 32) for first in (0, 32, 64)):
            layer.keys[:, :, page] = coarse(layer.keys[:, :, page], 2)
            layer.values[:, :, page] = coarse(layer.values[:, :, page].unflatten(3, (2, 32)), 4).flatten(3)

    folder = tiny(head_dim=64, initializer_range=0.1)
    view = View(quantised_kv=True)
    logits, exact = through(views_of(folder, view), view), continued(reference(folder))
    assert np.abs(logits - continued(reference(folder), change_cache=change)).max() < np.abs(logits - exact).max() / 20


def test_the_coarse_weights_are_those_of_q4(deep):
    view = View(quantised_weights=True)
    views, text = views_of(deep, view), TEXT[:1]
    with views.cache_of([], 1, "") as fork:
        logits = views.try_out([(fork, text)], view)
        assert np.abs(logits - views.try_out([(fork, text)], View())).max() > 0.3
    q4 = load_target(deep, weights="q4")
    np.testing.assert_allclose(
        logits, q4.forward([Rows(q4.open(()), text, [-1], 1)])[0].logits, atol=0.06
    )  # its cache is float16


@pytest.mark.parametrize("family", ["Qwen3", "Gemma 3"])
def test_hidden_states_match_transformers(tiny, family):
    folder = of_family(tiny, family)
    model, backend = reference(folder), load_target(folder)
    with torch.no_grad():
        expected = model(torch.tensor([TEXT[:20]]), output_hidden_states=True).hidden_states
        ((logits, states),) = backend.forward(
            [Rows(backend.open(()), TEXT[:20], range(-1, 19), 1)], PassSpec(range(len(expected)))
        )
        np.testing.assert_allclose(states[:-1], torch.cat(expected[:-1]), atol=2e-3)
        np.testing.assert_allclose(model.model.norm(torch.tensor(states[-1])), expected[-1][0], atol=2e-3)
    assert (
        logits.tobytes() == backend.forward([Rows(backend.open(()), TEXT[:20], range(-1, 19), 1)])[0].logits.tobytes()
    )


MIXED = [
    part(
        "merge", drafters=[chain(part("view", exit=0.5), 3), best_first(part("view", coarse_cache=True, window=32), 4)]
    ),
    part("merge", drafters=[chain(part("view", skip=0.3), 2), best_first(part("view", exit=0.8), 6)]),
    part("planner", sources=[part("view", coarse_weights=True), part("view", exit=0.5), part("suffix")]),
]


@pytest.mark.parametrize("memory", [None, "1100kB"])
@pytest.mark.parametrize(
    "recipe",
    [*(method.recipe for method in GROUPS["The target as its own drafter"]), *(Recipe(drafter=own) for own in MIXED)],
    ids=lambda recipe: recipe.name,
)
def test_views_never_change_the_answer(deep, recipe, memory, monkeypatch):
    # A planner goes by the clock, so it is made to draft.
    monkeypatch.setattr("forerun.planning.model_steps._worth_asking", ask_about_two_levels)
    monkeypatch.setattr("forerun.planning.costs.PassCosts.row_prices", lambda *_: [0.0] * 128)
    prompts = [TEXT[:70], TEXT[:90], TEXT[100:]]
    engine, plain = Engine(deep, recipe, memory=memory), Engine(deep, "off")
    outputs = engine.generate_batch(prompts, LONG)
    assert list(map(result, outputs)) == list(map(result, plain.generate_batch(prompts, LONG)))
    assert any("view" in source for output in outputs for source in output.stats.drafted_by)
    assert all_pages_free(engine)


def test_verification_repeats_none_of_an_early_exits_work(deep):
    engine = Engine(deep, Recipe(drafter=chain(part("view", exit=0.5), 3)))
    rows = rows_by_stage(engine)
    stats = engine.generate([5], LONG).stats
    assert rows[1] == rows[2 * LAYERS] == 1 + stats.passes + stats.drafted and stats.drafted > stats.passes


def test_the_search_beats_chance():
    worth = np.random.default_rng(0).random(40)
    bests = []
    for guided in (False, True):
        search = SkipSearch(range(40), 15)
        for trial in range(60):
            skips = search.most_promising() if guided and trial >= 8 else search.at_random()
            assert len(skips) == 15
            search.scores[skips] = worth[list(skips)].sum()
        bests.append(search.scores[search.best])
    assert bests[1] > (bests[0] + np.sort(worth)[-15:].sum()) / 2


IDLE = frozenset([4, 5, 8, 9])


def test_the_programme_finds_the_layers_that_do_nothing(idle):
    views = views_of(idle)
    with views.cache_of(TEXT[:40], 3, "") as fork:
        ((_, states),) = views.backend.forward([Rows(fork, TEXT[40:41], [-1], 0)], PassSpec(range(LAYERS + 1)))
        views.backend.commit(fork, ())
        views.backend.reserve(fork, 3)
        assert best_layers_to_skip(views, fork, states[:, 0], 2) == (2, 4)
    stats = Engine(idle, Recipe(drafter=chain(part("programmed-skips", skip=1 / 3), 4))).generate(TEXT, LONG).stats
    assert stats.accepted == stats.drafted > 60


def test_the_online_search_finds_them_too(idle):
    engine = Engine(idle, Recipe(drafter=chain(part("online-skips", skip=1 / 3), 1)))
    engine.generate(TEXT, Sampling(temperature=0, max_tokens=300, min_tokens=300, repetition_penalty=1))
    (source,) = drafter_of(engine).parts
    assert source.view_for(Text([])).skipped == IDLE


def test_the_search_beforehand_finds_them_and_is_kept(idle, caplog):
    caplog.set_level("INFO", "forerun")
    recipe = Recipe(drafter=chain(part("searched-skips", trials=40), 4))
    first, second = (drafter_of(Engine(idle, recipe)).parts[0].view_for(None) for _ in range(2))
    assert first == second and first.skipped >= IDLE and caplog.text.count("Searching") == 1


def test_a_request_takes_the_skips_of_the_nearest_example(deep, tmp_path):
    texts = {"letters": "abcab cabca " * 5, "digits": "12312 31231 " * 5}
    (tmp_path / "own.jsonl").write_text("\n".join(json.dumps({"category": k, "prompt": v}) for k, v in texts.items()))
    engine = Engine(deep, Recipe(drafter=chain(part("nearest-skips", examples="own.jsonl", trials=3), 2)))
    (source,) = drafter_of(engine).parts
    for text, view in zip(["cab abc " * 9, "321 132 " * 9], source._anchor_views, strict=True):
        stream = engine.stream([{"role": "user", "content": text}], LONG)
        next(stream)
        assert source.view_for(run_queue_of(engine).admitted[0]) is view
        stream.close()


def test_the_exit_moves_to_where_the_rest_does_nothing(deep, tmp_path):
    engine = Engine(with_idle_layers(deep, tmp_path, (2, 3, 4, 5)), "del")
    stream = engine.stream(TEXT, Sampling(temperature=0, max_tokens=200, min_tokens=200, presence_penalty=2))
    for _ in range(120):
        next(stream)
    (request,), (source,) = run_queue_of(engine).admitted, drafter_of(engine).parts
    assert source.view_for(request).exit == 2 and request.stats.accepted > 5 * request.stats.passes
    assert source.guess([DraftQuery(request, ())], 1)[0].tokens


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"mlp": [6]}, "a layer"),
        ({"attention": 3}, "lists of layers"),
        ({"exit": 4}, "exit"),
        ({"most_cost": 0.1}, "cost"),
    ],
)
def test_a_bad_view_is_refused(deep, settings, cause):
    with pytest.raises(ForerunError, match=cause):
        Engine(deep, Recipe(drafter=chain(part("view", **settings), 2)))


def test_pytorch_has_no_views(deep):
    with pytest.raises(ForerunError, match="only the native back end"):
        Engine(deep, "swift", backend="torch")


@pytest.mark.real_model
def test_auto_drafts_with_a_view_only_where_there_is_no_sibling():
    def sources(**options):
        return [source.name for source in drafter_of(Engine(REAL_MODEL, **options)).parts]

    assert "coarse-view" in sources()
    assert "coarse-view" not in sources(weights="q8") + sources(draft=REAL_MODEL)


@pytest.mark.real_model
def test_auto_goes_on_if_the_copy_cannot_be_made(monkeypatch):
    def refuse(self, view):
        raise ForerunError("the system refused memory")

    assert "4-bit copy" in models_of(Engine(REAL_MODEL)).describe_memory(1)
    monkeypatch.setattr(Views, "load", refuse)
    engine = Engine(REAL_MODEL)
    assert "4-bit copy" not in models_of(engine).describe_memory(1)
    assert "coarse-view" not in engine.generate("Once", Sampling(max_tokens=20, min_tokens=20)).stats.drafted_by


def test_pricing_the_views_does_not_recount_the_weights(deep, monkeypatch):
    find, calls = Module.find, []
    monkeypatch.setattr(Module, "find", lambda module, kind: calls.append(kind) or find(module, kind))
    Engine(deep)
    assert 0 < len(calls) < 10 * LAYERS
