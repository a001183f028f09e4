"""Drafters and decisions that `forerun train` makes, under the same names."""

from forerun.recipes.named.method import GIVEN, Table, best_first, chain, method, part


def _own(kind: str) -> Table:
    return part("trained", kind=kind)


def _tree(kind: str) -> Table:
    return best_first(_own(kind), 8, depth=5, width=3)


_TREE = "The tree is grown by confidence, where the paper's is fixed."

METHODS = [
    method(
        "eagle", _tree("eagle"), "8 nodes from a layer that predicts the next state", "EAGLE, Li et al., 2024", _TREE
    ),
    method("eagle3", _tree("eagle3"), "8 nodes from a layer over three fused states", "EAGLE-3, Li et al., 2025"),
    method(
        "medusa",
        _tree("medusa"),
        "8 nodes from a head for each depth",
        "Medusa, Cai et al., 2024",
        f"{_TREE} Verification is exact, and the target is not tuned.",
    ),
    method(
        "hydra",
        _tree("hydra"),
        "8 nodes from heads that read the guesses before theirs",
        "Hydra, Ankner et al., 2024",
        f"{_TREE} Hydra++'s attention layer is left out.",
    ),
    method(
        "mlp-speculator",
        _tree("mlp-speculator"),
        "8 nodes from stages that mix a state with a token",
        "Wertheimer et al., 2024",
        _TREE,
    ),
    method(
        "redrafter",
        part("beam", source=_own("redrafter"), width=3, depth=3),
        "A beam of 3 by 3 from one recurrent head",
        "ReDrafter, Cheng et al., 2024",
        "Beams that are dropped stay in the tree.",
    ),
    method(
        "kangaroo",
        chain(_own("kangaroo"), 6, confidence=0.6),
        "Attention on an early exit, in a chain that ends at a token below 0.6",
        "Kangaroo, Liu et al., 2024",
        "On PyTorch the early layers are computed twice.",
    ),
    method(
        "eesd",
        part("thompson", sources=[_own("eesd")], length=8),
        "A layer on an early exit, in a chain that Thompson sampling ends",
        "EESD, Liu et al., 2024",
        "The head is the target's, and the posterior is Beta. Follows the abstract.",
    ),
    method(
        "parallel",
        _tree("parallel"),
        "8 nodes from one pass over a block of masks",
        "ParallelSpec, Xiao et al., 2024",
        "The network is DFlash's.",
    ),
    method(
        "specdec++",
        chain(part("estimated", source=GIVEN, kind="specdec++"), 12, risk=0.7),
        "A chain that ends when a head puts the chance of a rejection above 0.7",
        "SpecDec++, Huang et al., 2024",
        "The head reads the guess's odds too, and learns from real verdicts. No token is sent without an estimate.",
    ),
    method(
        "disco",
        chain(part("estimated", source=GIVEN, kind="disco"), 12, confidence=0.5),
        "A chain that a classifier of the drafter's law ends",
        "DISCO, Mamou et al., 2024",
        "The classifier learns from real verdicts. When sampling, the chances that it reads have the target's noise.",
    ),
    method(
        "adaeagle",
        part("predicted-chain", sources=[GIVEN], length=8),
        "A chain whose length a head predicts from the target's state",
        "AdaEAGLE, Zhang et al., 2024",
        "Any drafter will do.",
    ),
    method(
        "judge",
        chain(GIVEN, 6),
        "A chain of 6, in which a token stays if a head finds no fault with it",
        "Judge Decoding, Bachmann et al., 2025",
        "The head reads the state after the final norm, and the usual test is the keyed one.",
        verifier=part("judge"),
    ),
]
