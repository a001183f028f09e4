"""Any table of costs, file of timings or trace is used or refused with our own error."""

import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_planner import Machine, planned

from forerun import ForerunError
from forerun.bench.traces import recorded_questions, replay, replay_decoders
from forerun.cli.main import run
from forerun.recipes.catalogue import NAMED
from forerun.replay.cost_table import read_cost_table
from forerun.replay.playback import ReplayedModels
from forerun.replay.trace import TRACE, read_trace

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # as NumPy tells of an overflow

numbers = st.sampled_from([0, 1, 2, -1, 0.01, 1e-7, 1e4, 1e-320, 10**400, 1e308, -1e308, math.inf, math.nan])
values = numbers | numbers | st.floats() | st.sampled_from([None, True, "", "./x", [], [[]], {}, {"1": 1}])
TABLE = {"version": 1, "target": {"rows": {"1": 0.1, "8": 0.2}, "slot": 1e-5, "pair": 1e-6, "head": 0.01}}


@st.composite
def changed(draw, original):
    """A copy of some JSON with one value, at any depth, replaced."""
    copied = container = copy.deepcopy(original)
    while True:
        key = draw(st.sampled_from(list(container) if isinstance(container, dict) else range(len(container))))
        if not (isinstance(container[key], dict | list) and container[key] and draw(st.integers(0, 5)) < 5):
            container[key] = draw(values)
            return copied
        container = container[key]


@pytest.fixture(scope="module")
def trace(target, tmp_path_factory):
    path = tmp_path_factory.mktemp("trace") / "trace"
    (prompts := path.with_name("prompts.txt")).write_text("abcabcabc\n")
    options = ["--prompts", prompts, "--min-tokens", 12, "--max-tokens", 12, "--no-race", "--no-passes", "--threads", 1]
    assert run(list(map(str, ["bench", "--model", target, "--record", path, *options]))) == 0
    return path


def check_replay(trace, table):
    models = ReplayedModels(trace, table, host_time=False)
    decoders = replay_decoders(models, [NAMED["off"], NAMED["auto"]])
    laps = replay(models, decoders, trace, recorded_questions(trace))
    assert laps and all(0 <= lap.stats.decode_seconds < math.inf for lap in laps)


sizes = st.sampled_from(["2", "02", "0", "-1", "1e308", "²", "", "999999999", "9" * 400, "9" * 5000])


@given(changed(TABLE) | st.just(TABLE), st.dictionaries(sizes, numbers, max_size=1))
def test_any_table_is_replayed_or_refused(trace, table, more_rows):
    table = copy.deepcopy(table)
    if isinstance(table["target"], dict) and isinstance(table["target"].get("rows"), dict):
        table["target"]["rows"].update(more_rows)
    (path := Path("costs.json")).write_text(json.dumps(table))
    try:
        costs = read_cost_table(path)
    except ForerunError as error:
        assert "costs.json" in str(error)
        return
    assert all(0 < costs.target.seconds(rows, 1000, 0) < math.inf for rows in (1, 2, 7, 5000))
    check_replay(read_trace(trace), costs)


@given(st.data())
def test_any_trace_is_replayed_or_refused(trace, data):
    about, arrays = TRACE.read(trace)
    if data.draw(st.integers(0, 3)):
        about = data.draw(changed(about))
    else:
        name = data.draw(st.sampled_from(list(arrays)))
        array = arrays[name]
        shapes = [array[:0], array[1:], array[None], array.astype(np.float32), np.full(array.shape, 2**20)]
        arrays[name] = data.draw(st.sampled_from([*shapes, *(np.full(array.shape, x) for x in (math.nan, 3e38))]))
    TRACE.write(Path("changed"), about, arrays)
    try:
        recorded = read_trace(Path("changed"))
        check_replay(recorded, recorded.costs)
    except ForerunError as error:
        assert str(error)


def speed_up_from(path, tokens=60):
    machine = Machine(path=path)
    return machine.run(planned(machine, 0.8, 0.1)[0], tokens)


@pytest.fixture(scope="module")
def timings(tmp_path_factory):
    path = tmp_path_factory.mktemp("timings") / "costs.json"
    speed_up_from(path)
    return json.loads(path.read_text())


@given(st.data())
def test_any_file_of_timings_leaves_the_planner_working(timings, data):
    (path := Path("timings.json")).write_text(json.dumps(data.draw(changed(timings))))
    assert speed_up_from(path, 20) > 0.5


@pytest.mark.parametrize("seconds", [1e308, 1e200, 1e-320])
def test_timings_that_no_machine_has_are_learned_again(timings, seconds):
    absurd = timings["target"] | {"mean": [seconds] * len(timings["target"]["mean"])}
    (path := Path("timings.json")).write_text(json.dumps(timings | {"target": absurd}))
    assert speed_up_from(path) == speed_up_from(None)
