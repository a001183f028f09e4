"""How often each rule accepts one of several drafts on real distributions, beside the most that any could."""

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

COUNTS = (1, 2, 4)  # of drafts at one position
KEPT_TOKENS = 256  # of each model's distribution
_TRIALS = 64  # at each position


@dataclass(frozen=True)
class Acceptance:
    rule: str
    drafts: str
    rates: list[float]  # for each of COUNTS


def measure_acceptance(
    plain: Decoder, questions: Sequence[Question], sampling: Sampling, progress: Callable[[str], None]
) -> tuple[list[Acceptance], str]:
    """With a note on the method. Every rule is run on the same drafts, at each position of the target's answers."""
    draft = draft_with_the_same_tokens(plain.models)
    if draft is None:
        raise ForerunError("--bound needs a draft model with the target's tokens: name one with --draft")
    rates: dict[tuple[str, str], dict[int, list[float]]] = {}  # by rule and kind of drafts, and then by count
    draft_rng = np.random.default_rng(0)
    rule_rng = Rng(0)
    positions = 0
    requests = make_requests(plain, questions, sampling)
    outputs = plain.complete(requests)
    for number, (question, request, output) in enumerate(zip(questions, requests, outputs, strict=True), 1):
        prompt = question.prompt(plain.models.model.tokenizer)
        for text, _, logits, draft_logits in reread(plain, prompt, request.sampler.options, output.token_ids, draft):
            if draft_logits is None:
                continue
            positions += 1
            target_probs, draft_probs = _cut(text.sampler.law(logits, ()), text.sampler.law(draft_logits, ()))
            for count in COUNTS:
                for rule, drafts, rate in _rates(target_probs, draft_probs, count, draft_rng, rule_rng):
                    rates.setdefault((rule, drafts), {}).setdefault(count, []).append(rate)
        progress(f"Acceptance: {number}/{len(questions)}")
    error = 1 / max(1, positions * _TRIALS) ** 0.5
    note = (
        f"Acceptance is over {positions} positions at temperature {sampling.temperature:g}, with {_TRIALS} trials at "
        f"each, so within ±{error:.3f}. Distributions keep each model's top {KEPT_TOKENS}."
    )
    rows = [Acceptance(rule, drafts, list(map(fmean, by_count.values()))) for (rule, drafts), by_count in rates.items()]
    return rows, note


def _cut(target_probs: Probs, draft_probs: Probs) -> tuple[Probs, Probs]:
    """Both, over the tokens that are among the likeliest of either."""
    count = min(KEPT_TOKENS, len(target_probs))
    kept = np.union1d(*(np.argpartition(-probs, count - 1)[:count] for probs in (target_probs, draft_probs)))
    return target_probs[kept] / target_probs[kept].sum(), draft_probs[kept] / draft_probs[kept].sum()


def _rates(
    target_probs: Probs, draft_probs: Probs, count: int, draft_rng: np.random.Generator, rule_rng: Rng
) -> Iterator[tuple[str, str, float]]:
    """Each rule, the kind of drafts, and how often it accepts one of them."""
    # The Gumbel-top-k trick: dividing by exponential noise and sorting samples without replacement.
    noise = draft_rng.exponential(size=(_TRIALS, len(draft_probs)))
    distinct = np.argsort(-draft_probs / noise, axis=1)[:, : min(count, np.count_nonzero(draft_probs))]
    independent = draft_rng.choice(len(draft_probs), (_TRIALS, count), p=draft_probs)
    for drawn, drafts in (("independent", independent), ("distinct", distinct)):
        yield "the bound", drawn, best_acceptance(target_probs, draft_probs, count, drawn == "distinct")
        for name, rule in VERIFIERS.items():
            if issubclass(rule, NodeRule) and drawn in rule.takes:
                coupling = rule().couple(target_probs, draft_probs, drafts.shape[1], drawn == "distinct")
                yield name, drawn, fmean(coupling(tokens, rule_rng) in tokens for tokens in drafts.tolist())
    target_choices = np.argmax(target_probs / noise, axis=1)  # under the same noise as the drafts
    is_accepted = (distinct == target_choices[:, None]).any(axis=1)
    yield "keyed (the default)", "distinct", float(is_accepted.mean())
