"""Each exact rule's output distribution, by enumeration, and the known results about how much each accepts."""

import collections
import itertools
import math

import numpy as np
import pytest
from engines import all_pages_free
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special
from tiny import END

from forerun import Engine, ForerunError, Recipe, Sampling
from forerun.audit.enumeration import (
    KINDS,
    Toy,
    ToySource,
    ToyText,
    distance,
    outcomes,
    output_distribution,
    step_outcomes,
    toy_drafter,
)
from forerun.drafting.base import Outcome, Step
from forerun.drafting.growth.beam import Beam
from forerun.drafting.growth.chain import Chain
from forerun.drafting.growth.fixed_tree import FixedTree
from forerun.drafting.growth.sequoia import Sequoia
from forerun.drafting.sources.jacobi import Jacobi
from forerun.drafting.sources.owed import Owed
from forerun.recipes.catalogue import GROUPS
from forerun.recipes.named.method import SAMPLED_MODEL, SUFFIX, best_first, branching, chain, part
from forerun.recipes.registry import VERIFIERS
from forerun.sampling.rng import Rng
from forerun.tree import DraftTree, Draws
from forerun.verifying.bound import best_acceptance
from forerun.verifying.importance import Importance
from forerun.verifying.ratio import NodeRule
from forerun.verifying.rejection import Rejection
from forerun.verifying.transport import Transport

EXACT = {name: rule for name, rule in VERIFIERS.items() if rule.guarantee == "same-distribution"}
NODE_RULES = [rule() for rule in EXACT.values() if issubclass(rule, NodeRule)]


def true_distribution(toy, length):
    """From the tables, without the sampler."""
    distribution = {}
    for text in itertools.product(range(toy.size), repeat=length):
        rows = [special.softmax(toy.logits(text[:at])[0].astype(float)) for at in range(length)]
        if toy.kind == "truncated":
            rows = [np.where(row > row.min(), row, 0) / (1 - row.min()) for row in rows]
        distribution[text] = math.prod(row[token] for row, token in zip(rows, text, strict=True))
    return distribution


def assert_exact(distribution, toy, length):
    assert distance(distribution, toy.distribution((), length)) < 1e-12
    assert distance(distribution, true_distribution(toy, length)) < 1e-6  # the sampler's softmax is float32


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("name", "drawn"), [(name, drawn) for name, rule in EXACT.items() for drawn in rule.takes])
def test_every_rule_gives_the_targets_distribution_on_every_draft_that_it_takes(name, drawn, kind):
    toy = Toy(kind, seed=1)
    assert_exact(output_distribution(toy, toy_drafter(toy, drawn), EXACT[name](), 3), toy, 3)


@pytest.mark.parametrize("kind", ["ordinary", "with zeros"])
@pytest.mark.parametrize(
    ("name", "grow", "length"),
    [
        ("rejection", lambda source: Beam(source, 2, 2), 3),
        ("traversal", lambda source: Beam(source, 2, 2), 3),
        ("rejection", lambda source: Sequoia(source, [0.6, 0.2, 0.1], 4), 4),
        ("traversal", lambda source: FixedTree(source, [[0, 0, 0], [0, 1], [1]]), 4),
        ("block", lambda source: Chain([source], 3), 4),
        ("block", lambda source: Chain([source], 3, confidence=0.4), 4),
        ("target-first", lambda source: FixedTree(Owed(source), [[0, 0], [1, 0]], replacement=True), 5),
    ],
)
def test_deeper_and_adaptive_trees_keep_the_distribution(name, grow, length, kind):
    toy = Toy(kind, seed=2, size=2 if length == 5 and kind == "ordinary" else 3)
    assert_exact(output_distribution(toy, grow(ToySource(toy)), EXACT[name](), length), toy, length)


def whole_run(toy, coupling, verifier, length):
    def run(rng):
        request, drafter = ToyText(toy, (), rng, length), Chain([Jacobi(coupling)], 3)
        while (before := len(request.tokens)) <= length:
            (tree,) = drafter.propose([request])
            logits = request.logits(tree)
            request.tokens += list(verifier.verify(tree, logits, request.sampler))
            drafter.observe(Step([Outcome(request, tree, logits, before)], 1, 0))
        return tuple(request.tokens[1 : 1 + length])

    distribution = collections.Counter()
    for text, chance in outcomes(run):
        distribution[text] += chance
    return distribution


@pytest.mark.parametrize("coupling", ["none", "maximal"])
@pytest.mark.parametrize("toy", [Toy("ordinary", 3, 2), Toy("with zeros", 3), Toy("truncated", 3)])
def test_jacobi_decoding_keeps_the_distribution_across_steps(toy, coupling):
    length = 4 if toy.size == 2 else 3
    assert_exact(whole_run(toy, coupling, Rejection(), length), toy, length)


def test_coupling_keeps_a_guess_as_often_as_the_two_distributions_allow():
    toy, old = Toy("ordinary"), np.array([0.1, 0.2, 0.7])
    kept = 0
    for token in range(3):
        tree, source = DraftTree(0), Jacobi("maximal")
        tree.add(tree.add(0, 1, 1, ""), token, 1, "")
        tree.draws[1] = Draws(old, [token])
        request = ToyText(toy, (), Rng(0), 9)
        logits = request.logits(tree)
        request.tokens.append(2)
        source.observe(Step([Outcome(request, tree, logits, 1)], 1, 0))

        def guess(rng, request=request, source=source):
            request.sampler.dice = rng
            return Chain([source], 1).propose([request])[0].tokens[1]

        kept += old[token] * sum(chance for guessed, chance in outcomes(guess) if guessed == token)
    assert kept == pytest.approx(np.minimum(old, special.softmax(logits[1])).sum())


def test_what_is_refused_would_indeed_be_biased():
    toy = Toy("ordinary", 3, 2)
    assert distance(whole_run(toy, "maximal", EXACT["block"](), 4), true_distribution(toy, 4)) > 1e-4
    assert (
        distance(
            output_distribution(toy, toy_drafter(toy, "distinct"), EXACT["k-sequential"](), 3),
            true_distribution(toy, 3),
        )
        > 1e-3
    )

    class Pruned(FixedTree):
        def propose(self, requests):
            (tree,) = super().propose(requests)
            distribution, tokens, _ = tree.draws[0]
            tree.draws[0] = Draws(distribution, [max(tokens, key=distribution.__getitem__)])
            return [tree]

    assert (
        distance(
            output_distribution(toy, Pruned(ToySource(toy), [[0], [1]]), Rejection(), 2), true_distribution(toy, 2)
        )
        > 1e-3
    )


@pytest.mark.parametrize(
    ("drafter", "verifier", "cause"),
    [
        (best_first(SAMPLED_MODEL, 5), "rejection", "pruned, merged"),
        (part("merge", drafters=[chain(SAMPLED_MODEL, 2), chain(SUFFIX, 2)]), "traversal", "pruned, merged"),
        (part("route", drafters=[chain(SAMPLED_MODEL, 2), chain(SUFFIX, 2)]), "block", "pruned, merged"),
        (part("planner", sources=[part("staged", source=SAMPLED_MODEL, helper=SUFFIX)]), "rejection", "pruned"),
        (branching(part("jacobi", coupling="maximal"), 2, 1), "rejection", "pruned"),
        (
            part("chain", sources=[part("recycling"), part("jacobi", coupling="maximal")], length=3),
            "rejection",
            "pruned",
        ),
        (part("adaptive-chain", sources=[part("jacobi", coupling="maximal")], length=3), "rejection", "pruned"),
        (branching(SAMPLED_MODEL, 2), "k-sequential", "without replacement"),
        (part("beam", source=SAMPLED_MODEL, width=2, depth=2), "transport", "without replacement"),
        (branching(SAMPLED_MODEL, 2, replacement=True), "block", "several draws"),
        (chain(part("jacobi", coupling="maximal"), 3), "traversal", "earlier step"),
        (best_first(SAMPLED_MODEL, 5), part("reflective", verifier="rejection"), "pruned"),
    ],
)
def test_a_biased_combination_is_refused(target, draft, drafter, verifier, cause):
    with pytest.raises(ForerunError, match=f"biased on .*{cause}"):
        Engine(target, Recipe(drafter=drafter, verifier=verifier), draft)
    Engine(target, Recipe(drafter=drafter), draft)


@st.composite
def pairs_of_laws(draw, size=4):
    weights = st.lists(st.sampled_from([0, 1e-4, 0.1, 0.5, 1, 2, 7]), min_size=size, max_size=size).filter(any)
    return [np.array(own) / sum(own) for own in (draw(weights), draw(weights))]


def drafts(draft_probs, count, distinct):
    count = min(count, int(np.count_nonzero(draft_probs))) if distinct else count
    possible = np.flatnonzero(draft_probs).tolist()
    for tokens in itertools.permutations(possible, count) if distinct else itertools.product(possible, repeat=count):
        left = [sum(draft_probs[t] for t in possible if not (distinct and t in tokens[:at])) for at in range(count)]
        yield tokens, math.prod(draft_probs[token] / mass for token, mass in zip(tokens, left, strict=True))


def acceptance(rule, target_probs, draft_probs, count, distinct=False):
    """It checks the distribution too."""
    distribution, accepted, coupling = (
        np.zeros(len(target_probs)),
        0,
        rule.couple(target_probs, draft_probs, count, distinct),
    )
    for tokens, drawn in drafts(draft_probs, count, distinct):
        for token, chance in outcomes(lambda rng, tokens=tokens: coupling(tokens, rng)):
            distribution[token] += drawn * chance
            accepted += drawn * chance * (token in tokens)
    np.testing.assert_allclose(distribution, target_probs, atol=1e-11)
    return accepted


def optimum(target_probs, draft_probs, count, distinct):
    """The whole transport problem."""
    sets, supply = zip(*drafts(draft_probs, count, distinct), strict=True)
    rows, tokens = np.array([(row, token) for row, own in enumerate(sets) for token in set(own)]).T
    matrix = np.vstack([rows == np.arange(len(sets))[:, None], tokens == np.arange(len(target_probs))[:, None]])
    return -optimize.linprog(-np.ones(len(rows)), matrix, [*supply, *target_probs]).fun


@settings(max_examples=30)
@given(pairs_of_laws(), st.integers(2, 3))
def test_known_results_about_acceptance(distributions, count):
    for rule in NODE_RULES:
        assert acceptance(rule, *distributions, 1) == pytest.approx(
            1 - np.abs(distributions[0] - distributions[1]).sum() / 2
        )
    bounds = [best_acceptance(*distributions, count, distinct) for distinct in (False, True)]
    assert bounds == pytest.approx([optimum(*distributions, count, distinct) for distinct in (False, True)], abs=2e-6)
    for rule in (*NODE_RULES, Transport(1), Importance(2)):
        assert acceptance(rule, *distributions, count) <= bounds[0] + 1e-9
    assert acceptance(Transport(), *distributions, count) == pytest.approx(bounds[0], abs=2e-6)
    assert acceptance(Importance(), *distributions, 2) == pytest.approx(
        best_acceptance(*distributions, 2, False), abs=2e-6
    )
    assert acceptance(EXACT["k-sequential"](), *distributions, count) >= (1 - 1 / math.e) * bounds[0]
    assert (
        acceptance(Rejection(), *distributions, count) - 1e-9
        <= acceptance(Rejection(), *distributions, count, True)
        <= bounds[1] + 1e-9
    )


def test_judging_a_draft_as_a_whole_keeps_more_tokens():
    def expected(toy, name, paths):
        steps = step_outcomes(toy, FixedTree(ToySource(toy), paths), EXACT[name](), 4)
        return sum(len(text) * chance for text, _, chance in steps)

    gains = []
    for toy in (Toy(kind, seed) for kind in ("ordinary", "with zeros") for seed in range(3)):
        block = expected(toy, "block", [[0, 0, 0]])
        assert block == pytest.approx(expected(toy, "traversal", [[0, 0, 0]]))
        gains += [block - expected(toy, "rejection", [[0, 0, 0]])]
        gains += [expected(toy, "traversal", [[0, 0], [1]]) - expected(toy, "rejection", [[0, 0], [1]])]
    assert min(gains) > -1e-9 and min(max(gains[::2]), max(gains[1::2])) > 0.02


def test_the_beam_draws_whole_texts_without_replacement():
    toy = Toy("ordinary", 4)
    texts = list(itertools.product(range(3), repeat=2))
    probs = np.array([math.prod(special.softmax(toy.logits(t[:at])[1])[t[at]] for at in (0, 1)) for t in texts], float)
    distribution = collections.Counter()
    for tree, chance in outcomes(lambda rng: Beam(ToySource(toy), 2, 2).propose([ToyText(toy, (), rng, 9)])[0]):
        distribution[tuple(map(texts.index, tree.branches[3:]))] += chance
    assert distance(distribution, dict(drafts(probs, 2, True))) < 1e-6


@pytest.mark.parametrize("method", GROUPS["Exact rules for sampled drafts"], ids=lambda method: method.recipe.name)
def test_exact_recipes_work_with_everything(target, draft, method):
    engine, plain = Engine(target, method.recipe, draft), Engine(target, "off")
    greedy = Sampling(temperature=0, max_tokens=30, repetition_penalty=1.2, logprobs=1)
    assert engine.generate("abc", greedy).logprobs == plain.generate("abc", greedy).logprobs
    options = [Sampling(seed=seed, max_tokens=20, regex="[a-d]{3,6}x?", logit_bias={END: 3}) for seed in range(12)]
    options += [Sampling(seed=seed, max_tokens=1 + seed, top_k=2, presence_penalty=1) for seed in range(12)]
    outputs = engine.generate_batch(["abc"] * 24, options)
    assert all(set(out.text.removesuffix("x")) <= set("abcd") and 3 <= len(out.text) <= 7 for out in outputs[:12])
    assert all(len(out.token_ids) == 1 + seed or out.token_ids[-1] == END for seed, out in enumerate(outputs[12:]))
    assert [engine.generate("abc", own).token_ids for own in options[::5]] == [out.token_ids for out in outputs[::5]]
    assert sum(out.stats.accepted for out in outputs) > 0 and outputs[0].guarantee == "same-distribution"
    assert all_pages_free(engine)
