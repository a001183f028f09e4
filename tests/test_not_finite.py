"""Logits with a NaN or an infinity fail the request that reaches them, and no other, with or without a draft."""

import numpy as np
import pytest
import torch
from engines import all_pages_free, decoder_of, draft_backends, target_of
from test_cuda_graph import device, on  # noqa: F401
from tiny import ALWAYS, END, Scripted, chain_of, result

from forerun import Engine, ForerunError, Sampling
from forerun.engine.extras import Extras
from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Draws
from forerun.verifying.block import Block
from forerun.verifying.traversal import Traversal

PROMPT = [1, 2, 3]
SPOILT = 9  # the token whose logit is not finite
BOTH_CAUSES = r"not finite.*download it again.*--weights f32"


def spoil(backend, after, value=np.nan):
    """Spoils one logit of each row whose input is one of the tokens in `after`."""
    usual = backend.forward

    def forward(work, *arguments, **keywords):
        results = [result._replace(logits=result.logits.copy()) for result in usual(work, *arguments, **keywords)]
        for rows, (logits, _) in zip(work, results, strict=True):
            inputs = rows.tokens[len(rows.tokens) - len(logits) :]
            logits[np.isin(inputs, after), SPOILT] = value
        return results

    backend.forward = forward


def spoilt_engine(target, speculate, after, value=np.nan, draft=None):
    engine = Engine(target, speculate, draft, threads=1)
    spoil(target_of(engine), after, value)
    return engine


def tokens_before_the_error(engine, sampling):
    tokens = []
    with pytest.raises(ForerunError, match=BOTH_CAUSES):
        tokens.extend(chunk.token_id for chunk in engine.stream(PROMPT, sampling))
    return tokens


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "logit_bias": {SPOILT: -100}},
        {"top_k": 5, "logprobs": 2},
        {"top_p": 0.9, "typical_p": 0.9},
        {"regex": "[a-z]{20}"},
    ],
)
def test_the_same_tokens_come_before_the_error_with_any_draft(target, options, value):
    sampling = Sampling(seed=1, max_tokens=12, min_tokens=12, presence_penalty=2 * ("regex" in options), **options)
    answer = Engine(target, "off", threads=1).generate(PROMPT, sampling).token_ids
    expected = answer[: answer.index(answer[4]) + 1]
    for speculate in ("off", chain_of(Scripted([*PROMPT, *answer]))):
        engine = spoilt_engine(target, speculate, [answer[4]], value)
        assert tokens_before_the_error(engine, sampling) == expected
        assert all_pages_free(engine)


def test_a_stop_string_before_the_bad_row_ends_the_request_well(target):
    sampling = Sampling(temperature=0, logit_bias={97: 100, 98: 98}, frequency_penalty=2, stop="b")
    expected = Engine(target, "off").generate(PROMPT, sampling)
    engine = spoilt_engine(target, chain_of(Scripted([*PROMPT, *expected.token_ids, 5])), [98])
    output = engine.generate(PROMPT, sampling)
    assert result(output) == result(expected)


def test_a_rejected_guess_with_bad_logits_does_no_harm(target):
    sampling = Sampling(seed=1, max_tokens=12, logprobs=1)
    expected = Engine(target, "off").generate(PROMPT, sampling)
    unsaid = sorted(set(range(END)) - {*PROMPT, *expected.token_ids})
    engine = spoilt_engine(target, chain_of(Scripted([*PROMPT, *expected.token_ids], ALWAYS)), unsaid)
    output = engine.generate(PROMPT, sampling)
    assert (result(output), output.stats.drafted > 0) == (result(expected), True)


def test_nor_does_one_whose_keys_and_values_are_bad_on_pytorch(target):
    sampling = Sampling(seed=1, max_tokens=12)
    expected = Engine(target, "off").generate(PROMPT, sampling).token_ids
    engine = Engine(target, chain_of(Scripted([*PROMPT, *expected], ALWAYS)), backend="torch", threads=1)
    with torch.inference_mode():
        embeddings = target_of(engine).network.get_input_embeddings().weight
        embeddings[sorted(set(range(END)) - {*PROMPT, *expected})] = torch.nan
    assert [engine.generate(PROMPT, sampling).token_ids for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize("verifier", [Block(), Traversal()])
def test_a_rule_that_looks_ahead_may_reject_a_node_with_bad_logits(verifier):
    tree, draft_probs = DraftTree(0), np.array([0.01, 0.99])
    for node in range(2):
        tree.add(node, 1, 0.99, "source")
        tree.draws[node] = Draws(draft_probs, [1])
    logits = np.array([[0, -20], [np.nan, 0], [np.nan, 0]], np.float32)
    assert list(verifier.verify(tree, logits, Sampler(Sampling(seed=0), [0], 2, ()))) == [0]


@pytest.mark.parametrize("speculate", ["speculative-sampling", "block", "mcsd-target", "typical-acceptance"])
def test_a_ratio_rule_fails_where_its_path_reaches_the_bad_row(target, draft, speculate):
    engine = spoilt_engine(target, speculate, [98], draft=draft)
    sampling = Sampling(seed=0, top_k=3, logit_bias={97: 40, 98: 38, 99: 40}, frequency_penalty=1)
    tokens = tokens_before_the_error(engine, sampling)
    assert tokens.index(98) == len(tokens) - 1


def test_a_prompts_scores_are_checked_and_its_neighbour_goes_on(target):
    sampling = Sampling(temperature=0, max_tokens=4, logprobs=0)
    engine = spoilt_engine(target, "off", [PROMPT[1]])
    decoder = decoder_of(engine)
    neighbour = decoder.request([4, 5], sampling)
    with pytest.raises(ForerunError, match=BOTH_CAUSES):
        decoder.complete([neighbour, decoder.request(PROMPT, sampling, Extras(score_prompt=True))])
    assert result(neighbour.output) == result(Engine(target, "off").generate([4, 5], sampling))


def test_minus_infinity_is_only_a_probability_of_zero(target):
    output = spoilt_engine(target, "off", range(END), -np.inf).generate(PROMPT, Sampling(max_tokens=3, logprobs=1))
    assert all(np.isfinite(each.logprob) for each in output.logprobs)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("speculate", ["auto", "svip", "eagle2-tree", "speculative-sampling", "recursive-beam"])
def test_a_drafters_bad_logits_never_fail_a_request(target, draft, speculate, value):
    engine = Engine(target, speculate, draft, threads=1)
    (backend,) = draft_backends(engine)
    spoil(backend, range(0, END, 2), value)
    for options in ({"temperature": 0}, {"top_p": 0.9, "logit_bias": {SPOILT: -100}}):
        sampling = Sampling(seed=1, max_tokens=16, min_tokens=16, **options)
        output = engine.generate(PROMPT, sampling)
        assert len(output.token_ids) == 16
        if output.guarantee == "same-tokens":
            assert result(output) == result(Engine(target, "off").generate(PROMPT, sampling))


def test_a_ban_does_not_hide_a_nan_on_the_device(target, device):  # noqa: F811
    engine = on(device, target, "off")
    stream = engine.stream(PROMPT, Sampling(temperature=0, min_tokens=50))
    next(stream)
    with torch.inference_mode():
        target_of(engine).network.get_output_embeddings().weight[END] = torch.nan
    with pytest.raises(ForerunError, match=BOTH_CAUSES):
        next(stream)
