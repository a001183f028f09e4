"""A chain's thresholds compare the drafter's own distribution, whatever noise its guesses are ranked with."""

import numpy as np
import pytest
from engines import drafter_of
from tiny import VOCABULARY, Text, reference, reference_logits

from forerun import Engine, Recipe, Sampling
from forerun.drafting.base import DraftQuery, Guesses, Source
from forerun.drafting.from_logits import confidence_from, guesses_from
from forerun.drafting.growth.adaptive import FannedChain
from forerun.drafting.growth.chain import Chain
from forerun.drafting.tables import TableSource
from forerun.recipes.named.method import part

SEEDS = range(100)
PROMPT = list(range(40, 60))


class Model(Source):
    """The same logits after every branch."""

    def __init__(self, probs):
        self.logits = np.full(VOCABULARY, -np.inf, np.float32)
        self.logits[: len(probs)] = np.log(probs)

    def guess(self, queries, count):
        return [guesses_from(self.logits, query, count, False) for query in queries]

    def confidence(self, query, guesses):
        return confidence_from(self.logits, query, guesses)


def trees(drafter, temperature=1):
    return drafter.propose([Text([0], temperature=temperature, seed=seed) for seed in SEEDS])


@pytest.mark.parametrize(
    ("probs", "temperature", "length"),
    [
        ([0.88, 0.09, 0.03], 1, 5),  # 0.43 nats
        ([0.7, 0.3], 1, 1),  # 0.61
        ([0.7, 0.3], 0.5, 5),  # 0.43 at this temperature
        ([0.93] + [0.07 / 250] * 250, 0, 1),  # 0.64, most of it in the tail
    ],
)
def test_svip_stops_by_the_drafters_entropy(probs, temperature, length):
    assert {len(tree) - 1 for tree in trees(Chain([Model(probs)], 5, entropy=0.6), temperature)} == {length}


class Table(TableSource):
    def __init__(self, probs):
        self.probs = probs

    def look_up(self, request, branch):
        return Guesses(list(range(len(self.probs))), self.probs)


@pytest.mark.parametrize("source", [Model, Table])
def test_a_chain_ends_with_the_first_token_that_is_unlikely_to_the_drafter(source):
    chains = [tree.tokens[1:] for tree in trees(Chain([source([0.5, 0.3, 0.2])], 50, confidence=0.4))]
    assert all(set(tokens[:-1]) <= {0} and tokens[-1] != 0 for tokens in chains)
    assert max(map(len, chains)) > 3


def test_a_fans_width_follows_the_drafters_likeliest_token():
    fans = trees(FannedChain(Model([0.6, 0.2, 0.1, 0.1]), 1, [4, 3, 2, 1]))
    assert {len(tree) - 1 for tree in fans} == {3}


class Noting(Chain):
    """Notes its source's guess and confidence at each root."""

    def __init__(self, sources: list[Source]):
        super().__init__(sources, 3)
        self.seen = []

    def propose(self, requests):
        (source,), query = self.parts, DraftQuery(requests[0], ())
        (guesses,) = source.guess([query], 4)
        if guesses.tokens:
            self.seen.append((list(query.request.tokens), guesses, source.confidence(query, guesses)))
        return super().propose(requests)


def noted(model, source, draft, **recipe):
    engine = Engine(model, Recipe(drafter=part(Noting, sources=[source]), **recipe), draft, threads=1)
    engine.generate(PROMPT, Sampling(seed=1, temperature=1, min_tokens=0, max_tokens=12))
    seen = drafter_of(engine).seen
    assert len(seen) > 1
    return seen


MODEL = part("draft-model", weights="f32")


@pytest.mark.parametrize(
    ("source", "recipe"),
    [
        (MODEL, {}),
        (MODEL | {"bridge": "tokens"}, {}),
        (part("staged", source=MODEL, helper=part("suffix")), {}),
        (part("view"), {}),
        (part("member", place=0), {"target": part("ensemble", terms=[part("model")] * 2, weights=[1, 1])}),
    ],
    ids=str,
)
def test_a_models_confidence_is_the_softmax_of_its_logits(target, source, recipe):
    model = reference(target)
    for text, guesses, confidence in noted(target, source, target, **recipe):
        probs = np.exp(reference_logits(model, text)[-1])
        probs /= probs.sum()
        expected = probs[guesses.tokens[0]], probs.max()
        assert (confidence.first_guess, confidence.highest) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("name", ["trained", "jacobi"])
def test_other_sources_leave_the_noise_out_too(deep, trained, name):
    """Adding the noise to the logarithms of their probabilities gives the chances of their guesses."""
    checked = 0
    for text, guesses, confidence in noted(deep, part(name), trained("eagle3")):
        if len(guesses.tokens) > 1:
            noise = Text(text, temperature=1, seed=1).sampler.noise(range(VOCABULARY), ())
            weights = confidence.probs * np.exp(noise)
            np.testing.assert_allclose(guesses.chances, weights[guesses.tokens] / weights.sum(), rtol=1e-3)
            checked += 1
    assert checked
