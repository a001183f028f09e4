"""Speculation on recurrent and hybrid targets. The native back end verifies every recipe's drafts in these ways."""

from forerun.recipes.named.method import MODEL, branching, chain, method

METHODS = [
    method(
        "mamba-in-llama",
        chain(MODEL, 4),
        "A chain of 4, verified from one saved state, which catches up on the accepted tokens in a later pass",
        "The Mamba in the Llama, Wang et al., 2024",
        "The verification alone: nothing is distilled. Accepted tokens are replayed from their logged inputs, so only"
        " the recurrence runs again. On PyTorch a recurrent target gets no draft.",
    ),
    method(
        "stree",
        branching(MODEL, 2, 2, 1),
        "A tree of 10, verified in one scan in which each node starts from its parent's state",
        "STree, Wu et al., 2025",
        "Transitions are applied one by one along each branch, where the paper multiplies them out for the whole"
        " tree, which would round differently from plain decoding. On PyTorch a recurrent target gets no draft.",
    ),
]
