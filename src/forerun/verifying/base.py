"""The contract of a verifier, which decides from the target's logits how much of a draft to keep.

Papers disagree on which of p and q is the target's, so the rules here say `target_probs` and `draft_probs`.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple

from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Drawn, Floats

Guarantee = Literal["same-tokens", "same-distribution", "lossy"]
"""What a verifier promises: plain decoding's very tokens for a seed, samples from the same distribution, or neither."""


class Probe(NamedTuple):
    """Extra rows of a pass, which are never accepted. Their numbers follow the tree's nodes, which may be parents."""

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()


class Verifier(ABC):
    guarantee: ClassVar[Guarantee]
    takes: Collection[Drawn] | None = None
    """The kinds of draft that it keeps its guarantee on, if not all."""

    needs_states: Sequence[int] = ()
    """The target's hidden states that it wants in `tree.states`."""

    @abstractmethod
    def verify(self, tree: DraftTree, logits: Floats, sampler: Sampler) -> Iterator[int]:
        """Yields the tokens of a path from the root, and then one more. `logits` has a row for each node.

        It changes neither the tree nor the logits. It may advance `sampler.dice`, and set `sampler.verifier_state`.
        The caller stops asking at an end token, and appends nothing to the request until it has stopped.
        Raises ForerunError, from the sampler, if the path reaches a node where no token is allowed or finite.
        """

    def probe(self, tree: DraftTree, text: Sequence[int]) -> Probe:
        """More rows for a pass that has a draft. If there is room for them, their logits follow the tree's."""
        return Probe()


class NodeByNode(Verifier):
    """Chooses a token at the root, and goes on for as long as a child matches."""

    @abstractmethod
    def choose(self, tree: DraftTree, node: int, logits: Floats, sampler: Sampler) -> int:
        """The token that follows `node`, whose row is `logits`."""

    def verify(self, tree: DraftTree, logits: Floats, sampler: Sampler) -> Iterator[int]:
        node: int | None = 0
        while node is not None:
            token = self.choose(tree, node, logits[node], sampler)
            yield token
            node = tree.child(node, token)
