"""Judge Decoding (Bachmann et al., 2025)."""

from forerun.errors import check_number
from forerun.models.drafters.decision import DecisionHead, sigmoid
from forerun.models.model import Dimensions
from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Floats
from forerun.verifying.base import NodeByNode


class Judge(NodeByNode):
    """A guess that is not the target's token stays if a linear head, on the target's state at it, finds no fault."""

    guarantee = "lossy"

    def __init__(self, head: DecisionHead, dimensions: Dimensions, threshold: float = 0.99) -> None:
        self._head, self._threshold = head.expect("judge"), check_number("threshold", threshold, 0, 1)
        self.needs_states = [dimensions.final]

    def choose(self, tree: DraftTree, node: int, logits: Floats, sampler: Sampler) -> int:
        branch, children = tree.branches[node], tree.children(node)
        own = sampler.draw(logits, branch)
        if not children or tree.child(node, own) is not None or own in sampler.end_tokens:
            return own
        allowed = sampler.law(logits, branch, soft=True) > 0
        verdicts = sigmoid(self._head(tree.states[self.needs_states[0]][children]))
        guesses = ((tree.tokens[child], verdict) for child, verdict in zip(children, verdicts, strict=True))
        return next((token for token, verdict in guesses if verdict > self._threshold and allowed[token]), own)
