"""The default verifier (after Daliri et al., 2024)."""

from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Floats
from forerun.verifying.base import NodeByNode


class Keyed(NodeByNode):
    """Samples the target as plain decoding would. The tree decides only how many tokens one pass gives.

    Sampling uses the Gumbel-max trick, with noise that is keyed by the seed, the position and the token. A drafter
    ranks its guesses with the same noise, so the two agree about as often as under rejection sampling.
    """

    guarantee = "same-tokens"

    def choose(self, tree: DraftTree, node: int, logits: Floats, sampler: Sampler) -> int:
        return sampler.draw(logits, tree.branches[node])
