"""No tenant's requests, and no call's, hold up another's."""

import random
import tracemalloc

import pytest
from engines import add_requests, all_pages_free, decoder_of, drafter_of, models_of, run_queue_of, run_step
from tiny import result

from forerun import Engine, Sampling
from forerun.engine.extras import Extras
from forerun.engine.run_queue import PATIENCE_PASSES
from forerun.engine.scheduler import MOST_RUNNING


def submit(engine, tenant, prompt, tokens, samples=1, owner=None):
    sampling = Sampling(min_tokens=tokens, max_tokens=tokens, seed=1, logprobs=0)
    extras = [Extras(tenant if owner is None else owner, sample_index=n, tenant=tenant) for n in range(samples)]
    requests = [decoder_of(engine).request(prompt, sampling, each) for each in extras]
    add_requests(engine, *requests)
    return requests


def passes_until_done(engine, requests, most=5000):
    for passes in range(most):
        if all(request.finished for request in requests):
            return passes
        run_step(engine)
    raise AssertionError("they were starved")


def text(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


@pytest.fixture(scope="module")
def roomy(tiny):
    return tiny(max_position_embeddings=4096)


FLOODS = {
    "many samples": lambda engine: submit(engine, "a", text(20), 200, samples=128),
    "a long prompt": lambda engine: submit(engine, "a", text(decoder_of(engine).context - 2), 1),
    "many calls": lambda engine: [submit(engine, "a", text(100, n), 200)[0] for n in range(100)],
}


@pytest.mark.parametrize("memory", [None, "1MB"])
@pytest.mark.parametrize("flood", FLOODS)
def test_another_tenants_short_request_is_answered_in_the_next_passes(roomy, flood, memory):
    engine = Engine(roomy, "suffix", memory=memory)
    flooding = FLOODS[flood](engine)
    for _ in range(4):
        run_step(engine)
    assert passes_until_done(engine, submit(engine, "b", text(40, -1), 1)) <= 2
    assert not any(request.finished for request in flooding)


@pytest.mark.parametrize("flood", ["many samples", "a long prompt"])
def test_so_is_another_call_of_the_same_tenant(roomy, flood):
    engine = Engine(roomy, "off")
    flooding = FLOODS[flood](engine)
    for _ in range(4):
        run_step(engine)
    assert passes_until_done(engine, submit(engine, "a", text(40, -1), 1)) <= 2
    assert not any(request.finished for request in flooding)


def test_more_tenants_than_a_pass_holds_take_turns(target):
    engine = Engine(target, "off")
    requests = [submit(engine, str(number), [number], 100)[0] for number in range(MOST_RUNNING + 8)]
    for _ in range(10):
        run_step(engine)
    assert {request.generated for request in requests} == {8}


def test_a_flow_of_short_requests_does_not_starve_one_that_needs_all_the_pages(roomy):
    engine = Engine(roomy, "off", memory="400kB")
    context = decoder_of(engine).context
    (large,) = submit(engine, "a", text(context - 12), 10)
    small = submit(engine, "b", text(8), 5)
    for _ in range(PATIENCE_PASSES + context // 100 + 12):
        if small[0].finished:
            small = submit(engine, "b", text(8), 5)
        run_step(engine)
    assert large.output and passes_until_done(engine, small) <= 5


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_tenants_gets_plain_answers_from_few_pages(target, draft, seed):
    rng, requests = random.Random(seed), []
    engine, plain = Engine(target, "draft-model", draft, memory="400kB"), Engine(target, "off")
    for _ in range(25):
        prompt = text(rng.choice([3, 60, 140]), rng.randrange(3))
        call = rng.choice("abc"), prompt, rng.choice([1, 40]), rng.choice([1, 4])
        requests += zip(submit(engine, *call), submit(plain, *call), strict=True)
        for _ in range(rng.randrange(4)):
            run_step(engine)
    drafted, expected = zip(*requests, strict=True)
    passes_until_done(engine, drafted), passes_until_done(plain, expected)
    assert [result(request.output) for request in drafted] == [result(request.output) for request in expected]
    assert run_queue_of(engine).preemptions and all_pages_free(engine)
    assert not run_queue_of(engine).queue.requests()


@pytest.mark.parametrize("recipe", ["suffix", "token-recycling", "stand", "aded"])
def test_the_tables_of_many_owners_keep_within_the_budget(target, recipe):
    engine = Engine(target, recipe, memory="4MB")
    (source,) = (part for part in drafter_of(engine).walk() if getattr(part, "tables", None))
    passes_until_done(engine, submit(engine, "a", text(200), 30, owner="first"))
    tracemalloc.start()
    for salt in range(32):
        passes_until_done(engine, submit(engine, "a", text(40, salt), 12, owner=str(salt)))
    in_python = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/drafting/*")])
    tracemalloc.stop()
    held = sum(trace.size for trace in in_python.traces)
    tables = [table for salt in range(32) if (table := source.tables.get(str(salt)))]
    held += sum(64 * getattr(table, "slots", 0) for table in tables)  # a suffix index lies in C++
    assert 0 < held <= models_of(engine).memory.allotment.table_bytes == 125_000
    assert source.tables.get("31") and not source.tables.get("first")
