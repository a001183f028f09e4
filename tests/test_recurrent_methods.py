"""The published methods for recurrent targets verify a whole draft in one pass, and never compute a token twice."""

import pytest
from engines import rows_by_stage
from families.qwen3_5 import CASES
from tiny import result

from forerun import Engine, Sampling

SAMPLING = Sampling(max_tokens=60, min_tokens=60, seed=1, logprobs=2)


@pytest.mark.parametrize(("recipe", "nodes"), [("mamba-in-llama", 4), ("stree", 10)])
def test_a_hybrid_verifies_a_draft_in_one_pass(recipe, nodes, tmp_path):
    CASES[0].write(tmp_path)
    engine = Engine(tmp_path, recipe, draft=tmp_path)  # the draft is quantised, and so is sometimes wrong
    rows = rows_by_stage(engine)
    output = engine.generate([1, 2, 3], SAMPLING)
    stats = output.stats
    assert result(output) == result(Engine(tmp_path, "off").generate([1, 2, 3], SAMPLING))
    assert 30 < stats.accepted < stats.drafted and stats.drafted > 0.7 * nodes * stats.passes
    assert rows[1] == stats.prompt_tokens + stats.passes + stats.drafted
