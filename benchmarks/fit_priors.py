"""Fits the weights that the planner's calibration starts from, on traces, and prints them as priors.json.

A trace has no hidden states, so a trained drafter's come from a real run. Use prompts that no benchmark does.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np

from forerun.bench.prompts import load_questions
from forerun.bench.race import make_requests
from forerun.bench.traces import recorded_questions, replay, replay_decoders
from forerun.drafting.base import Drafter, DraftQuery, DraftRequest, Guesses, Source, Step, roots
from forerun.engine.decoder import Decoder, make_decoders
from forerun.engine.store import ModelStore
from forerun.planning.calibration import Vote, collect_votes
from forerun.planning.priors import neutral_weights, prior_key
from forerun.planning.search import GUESSES
from forerun.recipes.catalogue import NAMED
from forerun.recipes.named.defaults import AUTO_WITHOUT_RIVALS
from forerun.recipes.recipe import Recipe
from forerun.replay.playback import ReplayedModels
from forerun.replay.trace import read_trace
from forerun.sampling.options import Sampling
from forerun.tree import DraftTree

Case = tuple[dict[int, list[Vote]], int]

_PULL = 2.0  # towards the neutral weights, for combinations that were seldom seen


class Survey(Drafter):
    """Asks every source at every position, and keeps a case for each combination of those that answer."""

    def __init__(self, sources: list[Source], cases: dict[tuple[bool, tuple[str, ...]], list[Case]]) -> None:
        self.parts = self._sources = sources
        self._cases = cases
        self._evidence: dict[str, Guesses] = {}

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        answers = {source.name: source.guess([DraftQuery(requests[0], ())], GUESSES)[0] for source in self._sources}
        self._evidence = {name: guesses for name, guesses in answers.items() if guesses.tokens}
        return roots(requests)

    def observe(self, step: Step) -> None:
        super().observe(step)
        evidence = self._evidence
        self._evidence = {}
        for size in range(1, len(evidence) + 1):
            for names in combinations(sorted(evidence), size):
                votes = collect_votes({name: evidence[name] for name in names})
                self._cases[step.outcomes[0].subject.sampler.greedy, names].append((votes, step.outcomes[0].said[0]))


def survey(decoder: Decoder, cases: dict[tuple[bool, tuple[str, ...]], list[Case]]) -> None:
    decoder.loop.drafter = Survey([part for part in decoder.loop.drafter.parts if isinstance(part, Source)], cases)


def fit(sources: tuple[str, ...], cases: list[Case]) -> dict[str, list[float]]:
    """Newton's method on the softmax's likelihood. Candidate 0 is "none of these"."""
    features = np.zeros((len(cases), 1 + GUESSES * len(sources), len(sources), 4))
    present, chosen = np.zeros(features.shape[:2]), np.zeros(features.shape[:2])
    for case, (votes, said) in enumerate(cases):
        present[case, : 1 + len(votes)] = 1
        chosen[case, [None, *votes].index(said if said in votes else None)] = 1
        for place, token_votes in enumerate(votes.values(), 1):
            for vote in token_votes:
                features[case, place, sources.index(vote.source)] = 1, vote.log_prob, vote.log_complement, vote.agreed
    flat = features.reshape(*present.shape, -1)
    start = np.tile(neutral_weights(len(sources)), len(sources))
    weights = start.copy()
    for _ in range(60):
        odds = present * np.exp(flat @ weights)
        chances = odds / odds.sum(axis=1, keepdims=True)
        centred = (flat - np.einsum("ck,ckf->cf", chances, flat)[:, None]).reshape(-1, len(weights))
        gradient = np.einsum("ck,ckf->f", chosen - chances, flat) - _PULL * (weights - start)
        curvature = centred.T @ (centred * chances.reshape(-1, 1)) + _PULL * np.eye(len(weights))
        weights += np.linalg.solve(curvature, gradient).clip(-0.5, 0.5) / 2
    return dict(zip(sources, weights.reshape(-1, 4).round(2).tolist(), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="*")
    parser.add_argument("--trained", nargs=3, metavar=("MODEL", "DRAFTER", "PROMPTS"))
    arguments = parser.parse_args()
    cases: dict[tuple[bool, tuple[str, ...]], list[Case]] = defaultdict(list)
    for trace in map(read_trace, arguments.traces):
        models = ReplayedModels(trace, trace.costs)
        (decoder,) = replay_decoders(models, [NAMED["auto"]])
        survey(decoder, cases)
        replay(models, [decoder], trace, recorded_questions(trace))
    if arguments.trained:
        model, drafter, prompts = arguments.trained
        live: dict[tuple[bool, tuple[str, ...]], list[Case]] = defaultdict(list)
        for temperature in (0, 0.8):
            (decoder,) = make_decoders(ModelStore(model, draft=drafter), [Recipe(drafter=AUTO_WITHOUT_RIVALS)])
            survey(decoder, live)
            sampling = Sampling(temperature=temperature, seed=0, max_tokens=96)
            for request in make_requests(decoder, load_questions(Path(prompts)), sampling):
                decoder.complete([request])
        cases |= {key: found for key, found in live.items() if "trained" in key[1]}
    lines = (
        f" {json.dumps(prior_key(*key))}: {json.dumps(fit(key[1], found))}" for key, found in sorted(cases.items())
    )
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
