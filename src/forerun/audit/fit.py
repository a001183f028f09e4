"""A goodness-of-fit test of generated tokens against the target's distribution, which differs for each of them.

Put the vocabulary in any order that depends only on the text so far, and note how much probability lies before the
token that came. If tokens follow the target's distribution, those places are independent and uniform (the probability
integral transform), so every token of every answer counts towards one test.
"""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.audit.reread import draft_with_the_same_tokens, nudged, reread, rounding_of
from forerun.engine.decoder import Decoder
from forerun.models.input_processor import Prompt
from forerun.sampling.options import Sampling
from forerun.sampling.sampler import Sampler
from forerun.tree import Floats, Probs

BINS = 10  # few enough that a few hundred tokens fill each
FALSE_ALARMS = 0.001  # the share of audits in which an exact recipe fails
POWER = 0.9  # the shift that an audit reports as detectable is found this often
_LONGEST_MATCH = 4  # as in prompt lookup, whose bias the order by copying is meant to show


class Divergence(NamedTuple):
    """Total variation from the target for each token. Exact in expectation if greedy, and otherwise a lower bound."""

    value: float
    error: float  # one standard error


class Fit:
    def __init__(self, plain: Decoder) -> None:
        self._plain = plain
        self._draft = draft_with_the_same_tokens(plain.models)
        self._random = random.Random(0)
        self._rounding = rounding_of(plain.models)
        self.tokens = 0
        self.impossible = 0  # tokens to which the target gives no probability
        self._bins: dict[str, list[int]] = {}  # for each order, where each token fell

    def add(self, prompt: Prompt, sampling: Sampling, answer: Sequence[int]) -> None:
        for request, token, logits, draft_logits in reread(self._plain, prompt, sampling, answer, self._draft):
            probs = request.sampler.law(logits, ())
            self.tokens += 1
            if not probs[token] and not self._is_near_a_cut(request.sampler, logits, token):
                self.impossible += 1
            if request.sampler.greedy:
                continue
            for name, keys in _orders(request.tokens, probs, logits, draft_logits).items():
                before = probs[keys > keys[token]].sum()
                tied = probs[keys == keys[token]].sum()
                place = before + self._random.random() * tied
                self._bins.setdefault(name, []).append(min(BINS - 1, int(place * BINS)))

    def _is_near_a_cut(self, sampler: Sampler, logits: Floats, token: int) -> bool:
        """On PyTorch, rounding may have put the token just inside a cut, such as top-k, when it was drawn."""
        return any(sampler.law(nudged(logits, token, by), ())[token] for by in (self._rounding, -self._rounding))

    def p_values(self) -> dict[str, float]:
        """By chi-squared, and multiplied by the number of orders, so that the least can be read by itself."""
        from scipy import stats

        counts = {name: np.bincount(bins, minlength=BINS) for name, bins in self._bins.items()}
        return {name: min(1, len(counts) * float(stats.chisquare(row).pvalue)) for name, row in counts.items()}

    def detectable(self) -> float:
        """The total variation between bins that is found with the stated power, however it is spread."""
        from scipy import optimize, stats

        critical = stats.chi2.isf(FALSE_ALARMS / len(self._bins), BINS - 1)
        noncentrality = optimize.brentq(lambda x: stats.ncx2.sf(critical, BINS - 1, x) - POWER, 1, 1000)
        return math.sqrt(noncentrality / min(map(len, self._bins.values()))) / 2

    def divergence(self) -> Divergence:
        """Each half of the tokens chooses the bins whose excess the other half measures, so noise adds nothing."""
        if not self._bins:
            share = self.impossible / max(1, self.tokens)
            return Divergence(share, math.sqrt(share * (1 - share) / max(1, self.tokens)))
        halves = [[_excess(bins[half::2]) for bins in self._bins.values()] for half in (0, 1)]
        values = []
        for choosing, measuring in (halves, halves[::-1]):
            order = int(np.argmax([np.abs(excess).sum() for excess in choosing]))
            values.append(measuring[order][choosing[order] > 0].sum())
        # The two values are correlated, so their mean is not much surer than either.
        return Divergence(float(np.mean(values)), math.sqrt(0.5 / self.tokens))


def _orders(
    text: Sequence[int], probs: Probs, logits: Floats, draft_logits: Floats | None
) -> dict[str, Floats | Probs]:
    """The keys of each order of the vocabulary. Each puts first the tokens that some kind of bias would favour."""
    orders: dict[str, Floats | Probs] = {"likelihood": probs, "copying": _matches(text, len(probs))}
    if draft_logits is not None:
        shared = min(len(draft_logits), len(probs))
        orders["the draft model's liking"] = np.pad(draft_logits[:shared] - logits[:shared], (0, len(probs) - shared))
    return orders


def _excess(bins: Sequence[int]) -> Probs:
    """Each bin's share of the tokens, less the share that it should have."""
    return np.bincount(np.array(bins, int), minlength=BINS) / max(1, len(bins)) - 1 / BINS


def _matches(text: Sequence[int], size: int) -> Probs:
    """Ranks a token by the longest ending of the text that it has followed, and then by how lately."""
    tokens = np.array(text)
    keys = np.zeros(size)
    places = np.arange(len(tokens))
    for length in range(min(_LONGEST_MATCH, len(tokens)) + 1):
        if length:
            places = places[places >= length]
            places = places[tokens[places - length] == tokens[-length]]
        np.maximum.at(keys, tokens[places], 1 + length + places / len(tokens))
    return keys
