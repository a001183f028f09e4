"""The prefix cache, and what owners may learn from each other."""

import random

import pytest
from engines import all_pages_free, decoder_of, models_of, open_models, run_queue_of, target_of
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import result

from forerun import Engine, Sampling
from forerun.backends.state.caches import PagedCaches
from forerun.backends.state.paged_kv import PagedKv
from forerun.engine.extras import Extras

SLOTS = 4


class Notebook(PagedCaches):
    """Each slot holds the whole text up to it, as a key and value depend on it."""

    def __init__(self, pages, idle):
        super().__init__(pages, SLOTS, idle, [PagedKv(self)])
        self.memory = [[None] * SLOTS for _ in range(pages)]

    def write(self, cache, tokens, owner):
        if self.reserve(cache, len(tokens) + 1):
            text = [*cache.tokens, *tokens, "rejected"]
            for slot in range(len(cache.tokens), len(text)):
                self.memory[cache.pages[slot // SLOTS]][slot % SLOTS] = owner, text[: slot + 1]
            cache.pending_tokens, cache.pending_parents = tokens, list(range(-1, len(tokens) - 1))
            self.commit(cache, tokens)

    def copy_page(self, source, destination):
        self.memory[destination] = list(self.memory[source])


@settings(max_examples=150)
@given(st.sampled_from([3, 8, 20, 2000]), st.sampled_from([0, 5, None]), st.integers(0, 10**6))
def test_pages_hold_their_own_text_and_all_that_was_computed_is_reused(pages, idle, seed):
    store, rng, live, seen = Notebook(pages, idle), random.Random(seed), {}, []
    for _ in range(120):
        tokens = rng.choices([0, 1], [6, 1], k=rng.randint(0, 14))
        if not live or rng.random() < 0.3:
            owner = rng.choice("ab")
            best = max((n for o, t in seen for n in range(len(t) + 1) if o == owner and t[:n] == tokens[:n]), default=0)
            live[cache := store.open(tokens, owner)] = owner
            assert cache.tokens == tokens[: len(cache.tokens)]
            assert len(cache.tokens) == best if (pages, idle) == (2000, None) else len(cache.tokens) <= best
        elif rng.random() < 0.6:
            store.write(cache := rng.choice(list(live)), tokens[:6], live[cache])
            seen.append((live[cache], list(cache.tokens)))
        else:
            store.close(cache := rng.choice(list(live)))
            del live[cache]
            assert idle is None or store.cached_pages <= idle
        for cache, owner in live.items():
            for slot in range(len(cache.tokens)):
                assert store.memory[cache.pages[slot // SLOTS]][slot % SLOTS] == (owner, cache.tokens[: slot + 1])
    for cache in live:
        store.close(cache)
    store.forget()
    assert (store.free_pages, store.cached_pages) == (pages, 0)


def test_the_text_that_was_used_longest_ago_goes_first_and_from_its_end():
    store = Notebook(7, None)
    for text in ([1] * 12, [2] * 11, [1] * 12, [3] * 7):
        cache = store.open(text)
        store.write(cache, text[len(cache.tokens) :], "")
        store.close(cache)
    assert [store.reusable([token] * 12) for token in (1, 2, 3)] == [12, 8, 7]


def rows_computed(backend):
    counts, forward = [], backend.forward
    backend.forward = lambda work, *more: (counts.append(sum(len(w.tokens) for w in work)), forward(work, *more))[1]
    return counts


def test_samples_read_their_prompt_once_and_share_its_pages(target, draft):
    engine, prompt = Engine(target, "draft-model", draft, memory="2MB"), list(range(200)) * 2
    models = models_of(engine)
    assert models.target.total_pages < 3 * len(prompt) / 32
    counts = [rows_computed(backend) for backend in (models.target, *models.drafts.values())]
    samplings = [Sampling(max_tokens=3, min_tokens=3, seed=seed) for seed in range(8)]
    outputs = engine.generate_batch([prompt] * 8, samplings)
    assert [output.stats.cached_tokens for output in outputs] == [0] + [399] * 7
    assert all(sum(own) < 600 for own in counts)
    assert (run_queue_of(engine).preemptions, all_pages_free(engine)) == (0, True)
    assert list(map(result, outputs)) == [result(Engine(target, "off").generate(prompt, each)) for each in samplings]


def test_a_drafter_hears_once_that_a_request_has_been_preempted(target):
    engine, finished = Engine(target, "suffix", memory="200kB"), []
    loop = decoder_of(engine).loop
    loop.drafter.finish = finished.append
    engine.generate_batch([[n] * 20 for n in range(8)], Sampling(max_tokens=120, min_tokens=120))
    assert 8 < len(finished) <= 8 + loop.run_queue.preemptions


def test_short_prompts_are_packed_into_one_pass(target):
    engine = Engine(target, "off")
    counts = rows_computed(target_of(engine))
    engine.generate_batch([[n] * (5 + n) for n in range(8)], Sampling(max_tokens=1))
    assert counts == [68]


@pytest.mark.parametrize("recipe", ["suffix", "token-recycling", "stand", "aded", "hierarchy", "draft-model"])
def test_one_owners_text_neither_drafts_for_another_nor_warms_its_caches(target, draft, recipe):
    decoder = decoder_of(Engine(target, recipe, draft))
    counts = [rows_computed(backend) for backend in (decoder.models.target, *decoder.models.drafts.values())]

    def work(owner):
        for own in counts:
            own.clear()
        decoder.complete([decoder.request("Secret " * 9, Sampling(max_tokens=40, temperature=0), Extras(owner))])
        return [list(own) for own in counts]

    cold, warm = work("one"), work("one")
    assert all(first[1:] != second[1:] or first[0] > second[0] for first, second in zip(cold, warm, strict=True))
    assert work("two") == work("") == cold


@pytest.mark.parametrize("budget", [300_000, 10**6, 10**8])
def test_pages_and_drafts_fit_the_budget(target, draft, budget):
    models = open_models(target, draft=draft, memory=budget)
    models.load_draft("q8")
    pages = models.load_target().total_pages * models.memory.page_bytes
    assert 0.8 * budget < pages + models.memory.allotment.nodes * 258 * 4 * 2 <= budget
