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
        members, self._composed = composed.formula.members(), composed
        if len(lengths) != len(members):
            raise ForerunError(f"lengths must be one for each of the target's {len(members)} models")
        self.parts = chains = [Chain([MemberSource(composed, place)], length) for place, length in enumerate(lengths)]
        self._chains = {members[at]: chains[at] for at in sorted(range(len(members)), key=lambda at: -lengths[at])}

    def propose(self, requests: Sequence[DraftRequest]) -> list[DraftTree]:
        trees = dict(zip(requests, roots(requests), strict=True))
        proposers = {request: self._proposer(request) for request in requests}
        for chain in self._chains.values():
            own = [request for request in requests if proposers[request] is chain]
            trees.update(zip(own, chain.propose(own), strict=True))
        for tree in trees.values():
            tree.open_ended = len(tree) > 1
        return list(trees.values())

    def _proposer(self, request: DraftRequest) -> Chain:
        assert request.cache
        ready = (m for m in self._chains if self._composed.backend.has_read(request.cache, request.tokens, m))
        return self._chains[next(ready, next(iter(self._chains)))]
