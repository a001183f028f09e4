"""The drafts that a verifier judges when it is audited by itself."""

from forerun.recipes.named.method import chain, part
from forerun.recipes.recipe import Recipe

# The drafts are sampled, since on other drafts most rules do nothing.
# The last fallback needs nothing, so any model will do.
_WITHOUT_A_MODEL = part("jacobi", coupling="none")
_VIEW = part("view", skip=0.1, sample=True, optional=True, otherwise=[_WITHOUT_A_MODEL])
_SOURCE = part("draft-model", sample=True, optional=True, otherwise=[_VIEW])

SAMPLED_DRAFTS = Recipe(drafter=chain(_SOURCE, 4))
