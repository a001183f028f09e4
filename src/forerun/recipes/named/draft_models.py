"""Ways to grow a draft from a smaller model."""

from forerun.drafting.growth.sequoia import MODEL_RANKS
from forerun.recipes.named.method import MODEL, SUFFIX, best_first, chain, method, part

_TWO_TREES = [best_first(MODEL, 7, depth=4), best_first(SUFFIX, 7, depth=7)]
_STAGED = part("staged", source=MODEL, helper=SUFFIX)
_BANDIT = part("bandit", sources=[MODEL], lengths=[1, 2, 4, 7])
_BANDIT_DIFFERS = (
    "The reward is tokens per second. Exploration is scaled to the rewards' observed spread, not to their range. A"
    " step's requests share one length, and what is learned carries over between requests. Follows the abstract."
)

METHODS = [
    method("draft-model", chain(MODEL, 4), "A chain of 4, ranked with the target's noise", "Daliri et al., 2024"),
    method(
        "tli",
        chain(part("draft-model", bridge="tokens"), 4),
        "A chain of 4 among the tokens that two vocabularies share",
        "Timor et al., 2025",
        "Ranked with the target's noise, where the paper samples and rejects.",
    ),
    method(
        "slem",
        chain(part("draft-model", bridge="text"), 4),
        "A chain of 4 that crosses between vocabularies as text",
        "Timor et al., 2025",
    ),
    method("confidence", chain(MODEL, 12, confidence=0.4), "A chain of up to 12 that ends at a token below 0.4"),
    method(
        "svip",
        chain(MODEL, 40, entropy=0.6),
        "A chain of up to 40 that ends where the drafter's entropy is above 0.6 nats",
        "SVIP, Zhang et al., 2024",
    ),
    method(
        "bandit-ucb",
        _BANDIT | {"rule": "ucb"},
        "A chain of 1, 2, 4 or 7, chosen by upper confidence bounds",
        "BanditSpec, Hou et al., 2025",
        _BANDIT_DIFFERS,
    ),
    method(
        "bandit-exp3",
        _BANDIT | {"rule": "exp3"},
        "The same, chosen by EXP3",
        "BanditSpec, Hou et al., 2025",
        _BANDIT_DIFFERS,
    ),
    method(
        "fixed-tree", part("fixed-tree", source=MODEL, paths=[[0, 0, 0, 0], [0, 1], [1, 0]]), "7 nodes in a set shape"
    ),
    method(
        "sequoia-tree",
        part("sequoia", source=MODEL, acceptance=MODEL_RANKS, nodes=11),
        "The best 11 nodes for a fixed acceptance by rank",
        "Sequoia, Chen et al., 2024",
        "The programme alone, without the sampler or the choice of size.",
    ),
    method(
        "eagle2-tree",
        best_first(MODEL, 11, depth=5, layered=True),
        "5 layers that each expand their best 4, cut to 11 nodes",
        "EAGLE-2, Li et al., 2024",
        "The tree alone, on an ordinary draft model.",
    ),
    method(
        "opt-tree",
        best_first(MODEL, 11, depth=10, width=11, children=11, layered=True, min_gain=0.2),
        "The best 11 nodes, until a layer adds under 0.2 tokens",
        "OPT-Tree, Wang et al., 2024",
    ),
    method(
        "dyspec",
        best_first(MODEL, 7, depth=7, width=1),
        "7 nodes, expanding the likeliest one at a time",
        "DySpec, Xiong et al., 2024",
        "Children are ranked with the target's noise, not sampled. Follows the abstract.",
    ),
    method(
        "rasd",
        part("merge", drafters=[best_first(MODEL, 7, depth=4), chain(SUFFIX, 6)], prune=8),
        "A model tree of 7, and a copied chain whose first token is in the model's top 8",
        "RASD, Quan et al., 2025",
        "Follows the abstract.",
    ),
    method(
        "taps-merge",
        part("merge", drafters=_TWO_TREES),
        "The union of a model tree and a copied tree of 7 each",
        "TAPS, Zbib et al., 2026",
        "The paper combines two trained drafters, and keeps duplicate nodes.",
    ),
    method(
        "taps-route",
        part("route", drafters=_TWO_TREES),
        "Of those two trees, the one of higher mean confidence",
        "TAPS, Zbib et al., 2026",
        "The paper chooses between two trained drafters.",
    ),
    method(
        "staged",
        best_first(_STAGED, 7, depth=5),
        "A tree of 7, with copying that speculates for the draft model",
        "Spector and Ré, 2023",
        "The paper's last stage is a trigram model.",
    ),
    method(
        "cascade",
        part("extend", drafter=chain(_STAGED, 3), source=SUFFIX),
        "A staged chain of 3, then 4 copied tokens",
        "Cascade Drafting, Chen et al., 2023",
        "One neural drafter, and no lenience.",
    ),
    method(
        "ouroboros",
        part("extend", drafter=chain(_STAGED, 4), source=part("ngram-logits", rejected=True), phrases=2, length=3),
        "A staged chain of 4, then 2 phrases of 3 learned from every verified node",
        "Ouroboros, Zhao et al., 2024",
        "Copying stands in for lookahead decoding.",
    ),
]
