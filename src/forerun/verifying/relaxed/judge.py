"""Judge Decoding (Bachmann et al., 2025)."""

from forerun.errors import check_number
from forerun.models.drafters.decision import DecisionHead, sigmoid
from forerun.nn.decoder import Dimensions
from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Floats
from forerun.verifying.base import NodeByNode


class Judge(NodeByNode):
    """A guess that is not the target's token stays if a linear head, on the target's state at it, finds no fault."""

    guarantee = "lossy"

    def __init__(self, head: DecisionHead, dimensions: Dimensions, threshold: float = 0.99) -> None:
        self._head = head.expect("judge")
        self._threshold = check_number("threshold", threshold, 0, 1)
        self.needs_states = [dimensions.final]

    def choose(self, tree: DraftTree, node: int, logits: Floats, sampler: Sampler) -> int:
        branch = tree.branches[node]
        children = tree.children(node)
        target_token = sampler.draw(logits, branch)
        if not children or tree.child(node, target_token) is not None or target_token in sampler.end_tokens:
            return target_token
        allowed = sampler.law(logits, branch, soft=True) > 0
        final_states = tree.states[self.needs_states[0]]
        verdicts = sigmoid(self._head(final_states[children]))
        for child, verdict in zip(children, verdicts, strict=True):
            if verdict > self._threshold and allowed[tree.tokens[child]]:
                return tree.tokens[child]
        return target_token
