"""EESD (Liu et al., 2024): a whole decoder layer on an early exit, where Kangaroo has attention alone."""

from forerun.nn.drafters.base import Description
from forerun.nn.drafters.kangaroo import Kangaroo


class Eesd(Kangaroo):
    kind = "eesd"
    description = Description(
        "A layer on an early exit, in a chain that Thompson sampling ends",
        "EESD, Liu et al., 2024",
        "The head is the target's, and the posterior is Beta. Follows the abstract.",
    )
    growth = {"part": "thompson", "length": 8}
    has_mlp = True
    layers_per_early_layer = 6
