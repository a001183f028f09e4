"""Speculative safety-aware decoding (Wang et al., 2025): where two models keep disagreeing, the safe one wins."""

from collections.abc import Sequence

import numpy as np

from forerun import _core
from forerun.backends.composed.terms import RULED_OUT, MemberLogits, Term
from forerun.errors import check_integer, check_number
from forerun.tree import Floats

_DEEPEST = 512  # rank at which to look for tokens in common


class SafetyMix(Term):
    """Mixes the tokens that both models rank high, with the safe one's weight at `trusting`.

    If the safe model's first choice led that mix at less than `agreement` of the last `lookback` positions, it mixes
    those that either ranks high instead, at `wary`. That depends on the text alone, so no draft can change it.
    """

    def __init__(
        self,
        model: Term,
        safe: Term,
        tokens: int = 10,
        trusting: float = 0.3,
        wary: float = 0.8,
        agreement: float = 0.6,
        lookback: int = 7,
    ) -> None:
        self.set_terms([model, safe])
        self._count = check_integer("tokens", tokens, 1, 100)
        self._trusting = check_number("trusting", trusting, 0, 1)
        self._wary = check_number("wary", wary, 0, 1)
        self._agreement = check_number("agreement", agreement, 0, 1)
        self.lookback = check_integer("lookback", lookback, 1, 32)

    def mark(self, by_member: MemberLogits) -> bool:
        """Whether the safe model's first choice leads the trusting mix."""
        return bool(self.logits(by_member).argmax() == self.terms[1].logits(by_member).argmax())

    def logits(self, by_member: MemberLogits, marks: Sequence[bool] = ()) -> Floats:
        probs, safe_probs = (_core.softmax(term.logits(by_member), 1) for term in self.terms)
        if marks.count(True) >= self._agreement * len(marks):
            kept = self._in_common(probs, safe_probs)
            weight = self._trusting
        else:
            kept = [*_core.top_k(probs, self._count), *_core.top_k(safe_probs, self._count)]
            weight = self._wary
        mixed: Floats = probs + np.float32(weight) * (safe_probs - probs)
        _core.take_logarithms(mixed)
        logits = mixed + RULED_OUT
        logits[kept] = mixed[kept]
        return logits

    def _in_common(self, probs: Floats, safe_probs: Floats) -> list[int]:
        """The first tokens to be in both rankings. If the model's best is not among them, that one alone."""
        ranking = _core.top_k(probs, _DEEPEST)
        safe_ranks = {token: rank for rank, token in enumerate(_core.top_k(safe_probs, _DEEPEST))}
        depths = {token: max(rank, safe_ranks[token]) for rank, token in enumerate(ranking) if token in safe_ranks}
        depth = max(sorted(depths.values())[: self._count], default=0)
        kept = [token for token in depths if depths[token] <= depth]
        return kept if kept[:1] == ranking[:1] else ranking[:1]
