"""What it takes to write a source, a drafter or a verifier."""

from forerun.drafting.base import Drafter, Guesses, Source
from forerun.tree import DraftTree
from forerun.verifying.base import Verifier

__all__ = ["DraftTree", "Drafter", "Guesses", "Source", "Verifier"]
