"""Block verification (Sun et al., 2024): a chain is judged as a whole, so a later token can save an earlier one."""

from collections.abc import Iterator

import numpy as np

from forerun.sampling.distributions import residual
from forerun.tree import Draws
from forerun.verifying.ratio import RatioRule, ScoredTree


class Block(RatioRule):
    takes = ("ranked", "single")

    def advance(self, scored: ScoredTree, node: int, draws: Draws) -> Iterator[int]:
        nodes, laws, weights = [node], [], [1.0]
        while weights[-1] and (drawn := scored.draws(nodes[-1])):
            target_probs, (token,) = scored.target_probs(nodes[-1]), drawn.tokens
            laws.append((weights[-1] * target_probs, drawn.law))
            weights.append(min(1, weights[-1] * target_probs[token] / drawn.law[token]))
            nodes.append(scored.child(nodes[-1], token))
        tokens = [scored.tree.tokens[each] for each in nodes[1:]]
        if scored.rng.flip(weights[-1]):
            yield from tokens
            yield scored.rng.pick(scored.target_probs(nodes[-1]))
            return
        # The longest prefix that passes its test is kept, so the tests run from the end.
        for length, (wanted, draft_probs) in reversed(list(enumerate(laws))):
            spare = np.maximum(wanted - draft_probs, 0).sum()
            if weights[length] == 1 or scored.rng.flip(spare / (spare + 1 - weights[length])):
                yield from tokens[:length]
                yield scored.rng.pick(residual(wanted, draft_probs))
                return
