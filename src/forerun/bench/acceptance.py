"""How often each rule accepts one of several drafts on real laws, beside the most that any could."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from forerun.audit.reread import draft_with_the_same_tokens, reread
from forerun.bench.prompts import Question
from forerun.bench.race import make_requests
from forerun.engine.decoder import Decoder
from forerun.errors import ForerunError
from forerun.recipes.registry import VERIFIERS
from forerun.sampling.options import Sampling
from forerun.sampling.rng import Rng
from forerun.tree import Probs
from forerun.verifying.bound import best_acceptance
from forerun.verifying.ratio import NodeRule

COUNTS = (1, 2, 4)
KEPT_TOKENS = 256  # of each model's law
_TRIALS = 64


@dataclass(frozen=True)
class Acceptance:
    rule: str
    drafts: str
    rates: list[float]  # for each of COUNTS


def measure_acceptance(
    plain: Decoder, questions: Sequence[Question], sampling: Sampling, progress: Callable[[str], None]
) -> tuple[list[Acceptance], str]:
    """With a note on the method. Every rule is run on the same drafts, at each position of the target's answers."""
    if (draft := draft_with_the_same_tokens(plain.models)) is None:
        raise ForerunError("--bound needs a draft model with the target's tokens: name one with --draft")
    rates: dict[tuple[str, str], dict[int, list[float]]] = {}
    random, rng, positions = np.random.default_rng(0), Rng(0), 0
    requests = make_requests(plain, questions, sampling)
    for number, (question, request, output) in enumerate(
        zip(questions, requests, plain.complete(requests), strict=True), 1
    ):
        prompt = question.prompt(plain.models.model.tokenizer)
        for text, _, logits, draft_logits in reread(plain, prompt, request.sampler.options, output.token_ids, draft):
            if draft_logits is not None:
                laws, positions = _cut(text.sampler.law(logits, ()), text.sampler.law(draft_logits, ())), positions + 1
                for count in COUNTS:
                    for rule, drafts, rate in _rates(*laws, count, random, rng):
                        rates.setdefault((rule, drafts), {}).setdefault(count, []).append(rate)
        progress(f"Acceptance: {number}/{len(questions)}")
    note = (
        f"Acceptance is over {positions} positions at temperature {sampling.temperature:g}, with {_TRIALS} trials at "
        f"each, so within ±{1 / max(1, positions * _TRIALS) ** 0.5:.3f}. Laws keep each model's top {KEPT_TOKENS}."
    )
    return [Acceptance(*key, [fmean(each) for each in own.values()]) for key, own in rates.items()], note


def _cut(target_probs: Probs, draft_probs: Probs) -> tuple[Probs, Probs]:
    count = min(KEPT_TOKENS, len(target_probs))
    kept = np.union1d(*(np.argpartition(-probs, count - 1)[:count] for probs in (target_probs, draft_probs)))
    return target_probs[kept] / target_probs[kept].sum(), draft_probs[kept] / draft_probs[kept].sum()


def _rates(
    target_probs: Probs, draft_probs: Probs, count: int, random: np.random.Generator, rng: Rng
) -> Iterator[tuple[str, str, float]]:
    clocks = random.exponential(size=(_TRIALS, len(draft_probs)))
    distinct = np.argsort(-draft_probs / clocks, axis=1)[:, : min(count, np.count_nonzero(draft_probs))]
    independent = random.choice(len(draft_probs), (_TRIALS, count), p=draft_probs)
    for drawn, drafts in (("independent", independent), ("distinct", distinct)):
        yield "the bound", drawn, best_acceptance(target_probs, draft_probs, count, drawn == "distinct")
        for name, rule in VERIFIERS.items():
            if issubclass(rule, NodeRule) and drawn in rule.takes:
                coupling = rule().couple(target_probs, draft_probs, drafts.shape[1], drawn == "distinct")
                yield name, drawn, fmean(coupling(tokens, rng) in tokens for tokens in drafts.tolist())
    yield (
        "keyed (the default)",
        "distinct",
        float((distinct == np.argmax(target_probs / clocks, axis=1)[:, None]).any(axis=1).mean()),
    )
