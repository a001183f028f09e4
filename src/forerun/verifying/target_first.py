"""Target-initialised candidates (Lu et al., 2024), in a form that keeps the target's law.

The paper draws several candidates for the token that ends a step, drafts after each, and keeps the one whose draft
lasts longest, which favours whatever is easy to continue. Here every candidate keeps an equal share of the outcome,
and rejection sampling runs over the pairs of a candidate and the token after it.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from forerun.sampling.sampler import Sampler
from forerun.tree import DraftTree, Draws, Floats, Probs
from forerun.verifying.base import Verifier
from forerun.verifying.ratio import ScoredTree
from forerun.verifying.rejection import try_in_turn


class TargetFirst(Verifier):
    """Puts off drawing a step's last token. Its law waits in the sampler, for a source to draw candidates from."""

    guarantee = "same-distribution"
    takes = ("ranked", "single", "independent")

    def verify(self, tree: DraftTree, logits: Floats, sampler: Sampler) -> Iterator[int]:
        scored, start = ScoredTree(tree, logits, sampler), sampler.position(())
        node, owed, draws = 0, sampler.owed.get(start), tree.draws.get(0)
        if draws and draws.law is owed:
            node, following, owed = _choose_candidate(scored, draws)
            yield tree.tokens[node]
            if following is not None:
                yield following
                node = scored.child(node, following)
            else:
                sampler.owed = {} if owed is None else {start + 1: owed}
                return
        while True:
            target_probs, owed = scored.target_probs(node) if owed is None else owed, None
            draws = scored.draws(node)
            token, target_probs = try_in_turn(target_probs, draws, scored.rng) if draws else (None, target_probs)
            if token is None and node and tree.parents[node] in tree.draws:
                sampler.owed = {sampler.position(tree.branches[node]): target_probs}
                return
            yield (token := scored.rng.pick(target_probs) if token is None else token)
            if (child := tree.child(node, token)) is None:
                return
            node = child


def _choose_candidate(scored: ScoredTree, candidates: Draws) -> tuple[int, int | None, Probs | None]:
    """A candidate's node, and either a draft that is accepted after it or the law that is left there."""
    counts = Counter(scored.child(0, token) for token in candidates.tokens)
    room = {
        node: count * (np.ones(1) if scored.ends(node) else scored.target_probs(node)) for node, count in counts.items()
    }
    for node in room:
        draws = scored.draws(node)
        for token, draft_probs in draws.turns() if draws else ():
            offered = sum(probs.sum() for probs in room.values()) * draft_probs
            if scored.rng.flip(room[node][token] / offered[token]):
                return node, token, None
            left = np.maximum(room[node] - offered, 0)
            if any(probs.any() for probs in (room | {node: left}).values()):  # else only rounding rejected it
                room[node] = left
    node = list(room)[scored.rng.pick(np.array([probs.sum() for probs in room.values()]))]
    return node, None, None if scored.ends(node) else room[node] / room[node].sum()
