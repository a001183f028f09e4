"""The source for whichever kind of drafter was given."""

from forerun.drafting.base import Source
from forerun.drafting.resources import Resources
from forerun.drafting.wrapper import Wrapper
from forerun.errors import ForerunError
from forerun.recipes.build import build_source
from forerun.recipes.named.method import given


def given_source(resources: Resources, sample: bool = False) -> Source:
    source = build_source(given(sample, vocabulary=2**16), resources)
    if isinstance(source, Wrapper):  # a bridge between two vocabularies
        name = resources.draft_model.name
        raise ForerunError(f"{name} has other tokens than {resources.model.name}: choose another draft")
    return source
