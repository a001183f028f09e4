"""Reflective verification (Wang et al., 2025): the target is invited to correct the draft, in the same pass."""

from collections.abc import Iterator, Sequence

from forerun.errors import ForerunError, check_integer, check_number
from forerun.models.tokenizer import Tokenizer
from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Floats
from forerun.verifying.base import Probe, Verifier


class Reflective(Verifier):
    """After the draft come `probe`, the text's last `repeated` tokens and the draft again.

    The logits at the copy get `weight` in a mean with the first ones, and `verifier` takes that for the target's.
    """

    guarantee = "lossy"

    def __init__(
        self, tokenizer: Tokenizer, verifier: Verifier, probe: str = "[BACK]", repeated: int = 4, weight: float = 0.3
    ) -> None:
        if not isinstance(probe, str):
            raise ForerunError(f"probe must be text, not {probe!r:.60}")
        self._verifier = verifier
        self.takes = verifier.takes
        (self._probe,) = tokenizer.encode_raw([probe])
        self._repeated = check_integer("repeated", repeated, 1, 64)
        self._weight = check_number("weight", weight, 0, 1)

    def probe(self, tree: DraftTree, text: Sequence[int]) -> Probe:
        lead = [*self._probe, *text[-self._repeated :]]
        root = len(tree) + len(lead) - 1  # the row that is the root of the copy
        deepest = max(range(len(tree)), key=lambda node: len(tree.branches[node]))
        parents = [deepest, *range(len(tree), root), *(root + parent for parent in tree.parents[1:])]
        return Probe([*lead, *tree.tokens[1:]], parents)

    def verify(self, tree: DraftTree, logits: Floats, sampler: Sampler) -> Iterator[int]:
        if len(logits) > len(tree):
            first = logits[: len(tree)]
            reflected = logits[-len(tree) :]
            logits = first + self._weight * (reflected - first)
        return self._verifier.verify(tree, logits, sampler)
