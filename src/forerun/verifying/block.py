"""Block verification (Sun et al., 2024): a chain is judged as a whole, so a later token can save an earlier one."""

from collections.abc import Iterator

import numpy as np

from forerun.sampling.distributions import residual
from forerun.tree import Draws, Probs
from forerun.verifying.ratio import RatioRule, ScoredTree


class Block(RatioRule):
    takes = ("ranked", "single")

    def advance(self, scored: ScoredTree, node: int, draws: Draws) -> Iterator[int]:
        nodes = [node]
        weights = [1.0]  # the probability, on average, that each prefix is kept
        distributions = []  # at each node: the target's, scaled by the weight, and the drafter's
        while weights[-1]:
            drawn = scored.draws(nodes[-1])
            if drawn is None:
                break
            (token,) = drawn.tokens
            scaled_probs = weights[-1] * scored.target_probs(nodes[-1])
            distributions.append((scaled_probs, drawn.law))
            weights.append(min(1, scaled_probs[token] / drawn.law[token]))
            nodes.append(scored.child(nodes[-1], token))

        tokens = [scored.tree.tokens[each] for each in nodes[1:]]
        if scored.rng.flip(weights[-1]):
            yield from tokens
            yield scored.rng.pick(scored.target_probs(nodes[-1]))
            return
        # The longest prefix that passes its test is kept, so the tests run from the end.
        for length in reversed(range(len(tokens))):
            scaled_probs, draft_probs = distributions[length]
            if weights[length] == 1 or scored.rng.flip(
                weight_after_rejection(weights[length], scaled_probs, draft_probs)
            ):
                yield from tokens[:length]
                yield scored.rng.pick(residual(scaled_probs, draft_probs))
                return


def weight_after_rejection(weight: float, scaled_probs: Probs, draft_probs: Probs) -> float:
    """The probability of keeping a node once its child has failed. `scaled_probs` is the target's times `weight`."""
    if weight == 1:
        return 1
    residual_mass = np.maximum(scaled_probs - draft_probs, 0).sum()
    return float(residual_mass / (residual_mass + 1 - weight))
