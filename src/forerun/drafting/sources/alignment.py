"""Alignment sampling (Wang et al., 2025): beside a token copied from the prompt, what the target expected there."""

from forerun import _core
from forerun.drafting.base import DraftRequest, Guesses
from forerun.drafting.sources.lookup import Lookup
from forerun.drafting.tables import ranked
from forerun.errors import check_integer
from forerun.tree import Branch, Floats

# Where the copy is wrong, what the target expected in the prompt is taken to be right half of the time.
_EXPECTED_SHARE = 0.5


class Alignment(Lookup):
    name = "alignment"
    needs_prompt_logits = True

    def __init__(self, shortest: int = 1, longest: int = 6, rivals: int = 2) -> None:
        super().__init__(shortest, longest)
        self._rivals = check_integer("rivals", rivals, 1, 16)
        # For each position of the prompt, these are the target's likeliest tokens and their probabilities.
        self._expected: dict[DraftRequest, dict[int, tuple[list[int], list[float]]]] = {}

    def observe_prompt(self, request: DraftRequest, position: int, logits: Floats) -> None:
        expected = self._expected.setdefault(request, {})
        for following, row in enumerate(logits, position + 1):
            expected[following] = _core.likeliest(row, self._rivals)

    def look_up(self, request: DraftRequest, branch: Branch) -> Guesses:
        position, chance = self.find(request, branch)
        if not position:
            return Guesses()
        copied = request.tokens[position]
        weights = {copied: chance}
        tokens, probs = self._expected.get(request, {}).get(position, ([], []))
        for token, probability in zip(tokens, probs, strict=True):
            weights[token] = weights.get(token, 0) + (1 - chance) * probability * _EXPECTED_SHARE
            if token == copied:  # only tokens that the target ranked above it join
                break
        return ranked(weights, 1)

    def finish(self, request: DraftRequest) -> None:
        super().finish(request)
        self._expected.pop(request, None)
