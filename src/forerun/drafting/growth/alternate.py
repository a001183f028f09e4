"""Speculative Ensemble (Fu et al., 2025): the members of a composed target take turns to propose."""

from collections.abc import Sequence

from forerun.backends.composed.backend import ComposedTarget
from forerun.drafting.base import Drafter, DraftRequest, roots
from forerun.drafting.growth.chain import Chain
from forerun.drafting.sources.member import MemberSource
from forerun.errors import ForerunError
from forerun.tree import DraftTree


class Alternate(Drafter):
    """A proposer does not read its own last guess. If that is accepted, a member that has read it proposes next.

    `lengths` has one item for each member. After a rejection, the one with the longest starts again.
    """

    def __init__(self, composed: ComposedTarget, lengths: list[int]) -> None:
        self._composed = composed
        members = composed.formula.members()
        if len(lengths) != len(members):
            raise ForerunError(f"lengths must be one for each of the target's {len(members)} models")
        chains = [Chain([MemberSource(composed, place)], length) for place, length in enumerate(lengths)]
        self.parts = chains
        longest_first = sorted(range(len(members)), key=lambda place: -lengths[place])
        self._chains = {members[place]: chains[place] for place in longest_first}

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        trees = dict(zip(requests, roots(requests), strict=True))
        proposers = {request: self._proposer(request) for request in requests}
        for chain in self._chains.values():
            assigned = [request for request in requests if proposers[request] is chain]
            trees.update(zip(assigned, chain.propose(assigned), strict=True))
        for tree in trees.values():
            tree.open_ended = len(tree) > 1
        return list(trees.values())

    def _proposer(self, request: DraftRequest) -> Chain:
        assert request.cache
        for member, chain in self._chains.items():
            if self._composed.backend.has_logits(request.cache, request.tokens, member):
                return chain
        return next(iter(self._chains.values()))
