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
    grants = schedule(queue, pages, 32, nodes)
    granted = [(demand, grant) for demand, grant in zip(queue, grants, strict=True) if grant]
    assert sum(-(-(demand.length + grant.nodes) // 32) for demand, grant in granted) <= pages
    assert sum(grant.nodes for _, grant in granted) <= nodes
    assert sum(grant.rows for _, grant in granted) <= PREFILL_ROWS + MOST_RUNNING
    assert all(grant.rows <= (not demand.paused) * (demand.length - demand.cached) for demand, grant in granted)
    ready = [(demand, grant) for demand, grant in zip(queue, grants, strict=True) if not demand.paused]
    tenants = {demand.tenant for demand, _ in ready}
    assert not ready or any(grant and grant.rows for _, grant in ready)
    if ready and (len(tenants) == 1 or -(-ready[0][0].length // 32) <= pages // len(tenants)):
        assert ready[0][1].rows > 0


def test_tenants_share_the_rows_for_prompts():
    demands = [Demand(1000, 0, False, (), tenant) for tenant in "aab"] + [Demand(8, 0, False, (), "c")]
    assert [grant and grant.rows for grant in schedule(demands, 200, 32, 0)] == [80, None, 80, 8]


def test_a_long_prompt_does_not_stall_a_running_request():
    grants = schedule([Demand(1000, 0, False), Demand(50, 49, False)], 100, 32, 0)
    assert [grant.rows for grant in grants] == [SHARED_PREFILL_ROWS, 1]
    assert schedule([Demand(1000, 0, False)], 100, 32, 0)[0].rows == PREFILL_ROWS


def test_a_shared_page_counts_once():
    assert all(schedule([Demand(70, 69, False, [0, 1, page]) for page in (2, 3, 4)], 5, 32, 0))
