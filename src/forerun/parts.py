"""What it takes to write a source, a drafter or a verifier."""

from forerun.drafting.base import Confidence, Drafter, DraftQuery, DraftRequest, Guesses, Outcome, Source, Step
from forerun.tree import DraftTree
from forerun.verifying.base import Verifier

__all__ = [
    "Confidence",
    "DraftQuery",
    "DraftRequest",
    "DraftTree",
    "Drafter",
    "Guesses",
    "Outcome",
    "Source",
    "Step",
    "Verifier",
]
