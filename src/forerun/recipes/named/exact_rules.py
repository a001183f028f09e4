"""Sampled drafts, under rules that keep the target's distribution. The trees all have 8 nodes at most."""

from forerun.drafting.growth.sequoia import MODEL_RANKS
from forerun.recipes.named.method import SAMPLED_MODEL, branching, chain, method, part

_INDEPENDENT = branching(SAMPLED_MODEL, 2, 1, 1, 1, replacement=True)
_DISTINCT = branching(SAMPLED_MODEL, 2, 1, 1, 1)

METHODS = [
    method(
        "speculative-sampling",
        chain(SAMPLED_MODEL, 4),
        "A chain of 4, token by token",
        "Leviathan et al., 2023; Chen et al., 2023",
        verifier="rejection",
    ),
    method("block", chain(SAMPLED_MODEL, 4), "A chain of 4, judged as a whole", "Sun et al., 2024", verifier="block"),
    method(
        "spectr",
        _INDEPENDENT,
        "2 independent chains of 4, by k-sequential selection",
        "SpecTr, Sun et al., 2023",
        verifier="k-sequential",
    ),
    method(
        "spectr-plan",
        _INDEPENDENT,
        "The same chains, by an optimal transport plan",
        "SpecTr, Sun et al., 2023",
        "The plan tells the drafter's 6 likeliest tokens apart, and treats the rest as one.",
        verifier="transport",
    ),
    method(
        "importance",
        _INDEPENDENT,
        "The same chains: one draft is selected by importance weights, and then tested",
        "Khisti et al., 2024",
        "With the truncated program of 5 tokens, but not the truncated alphabet. Follows a description.",
        verifier="importance",
    ),
    method(
        "mcsd",
        _INDEPENDENT,
        "The same chains, by recursive rejection with replacement",
        "MCSD, Yang et al., 2024",
        "A token that is drawn twice has one node, with both its drafts below. The paper's form without "
        "replacement is recursive.",
        verifier="rejection",
    ),
    method(
        "mcsd-target",
        branching(part("owed", source=SAMPLED_MODEL), 2, 1, 1, 1, replacement=True),
        "2 candidates from the target for a step's last token, each with a chain of 3",
        "Lu et al., 2024",
        "The paper keeps the candidate whose draft lasts longest, which is biased. Here they are drawn with "
        "replacement and keep equal shares. There is no stopping model.",
        verifier="target-first",
    ),
    method(
        "recursive",
        _DISTINCT,
        "2 chains of 4 that start differently, by recursive rejection without replacement",
        "RSD-C, Jeon et al., 2024",
        "Tokens are drawn in turn, which has the distribution of Gumbel top-k.",
        verifier="rejection",
    ),
    method(
        "recursive-beam",
        part("beam", source=SAMPLED_MODEL, width=2, depth=4),
        "A stochastic beam of 2, 4 deep, under the same rule",
        "RSD-S, Jeon et al., 2024",
        "Texts are drawn in turn, which has the distribution of the truncated Gumbels.",
        verifier="rejection",
    ),
    method(
        "sequoia",
        part("sequoia", source=SAMPLED_MODEL, acceptance=MODEL_RANKS, nodes=8),
        "The best 8 nodes for a fixed acceptance by rank, drawn without replacement",
        "Sequoia, Chen et al., 2024",
        "The size is set, not chosen for the machine. A distribution that runs out of tokens gives no more children.",
        verifier="rejection",
    ),
    method(
        "traversal",
        _DISTINCT,
        "The tree of recursive, judged from the leaves up",
        "Weng et al., 2025",
        "Follows a description.",
        verifier="traversal",
    ),
    method(
        "sjd",
        chain(part("jacobi", coupling="none"), 5),
        "A chain of 5, drawn afresh from the last pass's logits",
        "SJD, Teng et al., 2024",
        "A new position copies its neighbour, where the paper's default is random.",
        verifier="rejection",
    ),
    method(
        "mc-sjd",
        chain(part("jacobi", coupling="maximal"), 5),
        "The same, keeping each old guess as often as its new distribution allows",
        "MC-SJD, So et al., 2025",
        "As for sjd.",
        verifier="rejection",
    ),
]
