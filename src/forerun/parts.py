"""What it takes to write a source, a drafter or a verifier."""

from forerun.drafting.base import Confidence, Drafter, Guesses, Source
from forerun.tree import DraftTree
from forerun.verifying.base import Verifier

__all__ = ["Confidence", "DraftTree", "Drafter", "Guesses", "Source", "Verifier"]
