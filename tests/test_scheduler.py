from hypothesis import given
from hypothesis import strategies as st

from forerun.backends.base import PREFILL_ROWS
from forerun.engine.scheduler import MOST_RUNNING, SHARED_PREFILL_ROWS, Demand, schedule


@st.composite
def demands(draw, tenants):
    length = draw(st.integers(1, 400))
    cached = draw(st.integers(0, length - 1) | st.just(length - 1))
    tenant, call = draw(st.sampled_from(tenants)), draw(st.integers(0, 3))
    return Demand(length, cached, draw(st.booleans()), (), tenant, call)


queues = st.lists(demands("a"), max_size=50) | st.lists(demands("abc"), max_size=50)


@given(queues, st.integers(13, 400), st.integers(0, 500))
def test_grants_fit_the_pages_and_the_oldest_request_always_runs(queue, pages, nodes):
    token_budgets = schedule(queue, pages, 32, nodes)
    granted = [
        (demand, token_budget) for demand, token_budget in zip(queue, token_budgets, strict=True) if token_budget
    ]
    assert sum(-(-(demand.length + token_budget.nodes) // 32) for demand, token_budget in granted) <= pages
    assert sum(token_budget.nodes for _, token_budget in granted) <= nodes
    assert sum(token_budget.rows for _, token_budget in granted) <= PREFILL_ROWS + MOST_RUNNING
    assert all(
        token_budget.rows <= (not demand.paused) * (demand.length - demand.cached) for demand, token_budget in granted
    )
    ready = [
        (demand, token_budget) for demand, token_budget in zip(queue, token_budgets, strict=True) if not demand.paused
    ]
    tenants = {demand.tenant for demand, _ in ready}
    assert not ready or any(token_budget and token_budget.rows for _, token_budget in ready)
    if ready and (len(tenants) == 1 or -(-ready[0][0].length // 32) <= pages // len(tenants)):
        assert ready[0][1].rows > 0


def test_tenants_share_the_rows_for_prompts():
    demands = [Demand(1000, 0, False, (), tenant) for tenant in "aab"] + [Demand(8, 0, False, (), "c")]
    assert [token_budget and token_budget.rows for token_budget in schedule(demands, 200, 32, 0)] == [80, None, 80, 8]


def test_a_long_prompt_does_not_stall_a_running_request():
    token_budgets = schedule([Demand(1000, 0, False), Demand(50, 49, False)], 100, 32, 0)
    assert [token_budget.rows for token_budget in token_budgets] == [SHARED_PREFILL_ROWS, 1]
    assert schedule([Demand(1000, 0, False)], 100, 32, 0)[0].rows == PREFILL_ROWS


def test_a_shared_page_counts_once():
    assert all(schedule([Demand(70, 69, False, [0, 1, page]) for page in (2, 3, 4)], 5, 32, 0))
