"""RoPE's frequencies, against those of transformers."""

import pytest
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from forerun.nn.rope import parse_rope


@pytest.mark.parametrize("more", [{}, {"partial_rotary_factor": 0.25}, {"partial_rotary_factor": 0.3, "factor": 4.0}])
def test_proportional_rope_turns_only_the_fastest_pairs(more):
    settings = {"rope_type": "proportional", "rope_theta": 500.0, **more}
    expected, scale = ROPE_INIT_FUNCTIONS["proportional"](LlamaConfig(head_dim=24, rope_parameters=dict(settings)))
    rope = parse_rope(settings, 24, 2048)
    assert rope.frequencies == pytest.approx(expected.tolist())
    assert rope.scale == scale
