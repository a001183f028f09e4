"""Who writes the answers that a drafter learns from. The target gives the labels in any case."""

from collections.abc import Sequence

from forerun.drafting.base import Drafter, DraftRequest, NoDraft
from forerun.drafting.growth.chain import Chain
from forerun.drafting.resources import Resources
from forerun.sampling.sampler import Sampler
from forerun.training.examples import Keep
from forerun.training.recorder import Recorder
from forerun.training.sources import given_source
from forerun.tree import DraftTree, Floats
from forerun.verifying.base import NodeByNode, Verifier
from forerun.verifying.keyed import Keyed

_CHAIN_LENGTH = 4
_INTERLEAVED_RANK = 25  # a guess stands if it is among so many of the target's likeliest tokens


def rollout_parts(text: str, resources: Resources) -> tuple[Drafter, Verifier]:
    """`text` is the value of --text."""
    if text == "target":
        return NoDraft(), Keyed()
    drafter = _ChainWithoutBonus([given_source(resources, sample=True)], _CHAIN_LENGTH)
    return drafter, _TopKVerifier(_INTERLEAVED_RANK if text == "interleaved" else resources.model.vocab_size)


def recorded_rollout(
    text: str, taps: Sequence[int], window: int, longest: int, resources: Resources, keep: Keep
) -> tuple[Drafter, Verifier]:
    drafter, verifier = rollout_parts(text, resources)
    return Recorder(drafter, taps, window, longest, keep), verifier


class _ChainWithoutBonus(Chain):
    """The target adds no token of its own after a chain that passed."""

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        trees = super().propose(requests)
        for tree in trees:
            tree.open_ended = len(tree) > 1
        return trees


class _TopKVerifier(NodeByNode):
    """The target replaces a token that is not among its best (SKD; Xu et al., 2025)."""

    guarantee = "lossy"

    def __init__(self, best: int) -> None:
        self._best = best

    def choose(self, tree: DraftTree, node: int, logits: Floats, sampler: Sampler) -> int:
        for child in tree.children(node):
            guess = tree.tokens[child]
            rank = (logits > logits[guess]).sum()
            if rank < self._best:
                return guess
        return sampler.draw(logits, tree.branches[node])
