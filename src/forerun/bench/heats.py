"""Divides recipes into races that each have their own baseline."""

from collections.abc import Sequence

from forerun.engine.decoder import Decoder, make_decoders, warm_up
from forerun.engine.store import ModelStore
from forerun.recipes.catalogue import plain_form
from forerun.recipes.recipe import Recipe

# All of a heat hold their caches at once.
_MOST_RIVALS = 9


def make_heats(models: ModelStore, recipes: Sequence[Recipe]) -> list[list[Decoder]]:
    """Each starts with plain decoding of its recipes' target."""
    heats: list[list[Recipe]] = []
    for recipe in recipes:
        heat = next((own for own in heats if own[0].target == recipe.target and len(own) <= _MOST_RIVALS), None)
        if heat is None:
            heats.append(heat := [plain_form(recipe)])
        if recipe.name != heat[0].name:
            heat.append(recipe)
    decoders = make_decoders(models, [recipe for heat in heats for recipe in heat])
    warm_up(decoders)
    return [[decoders.pop(0) for _ in heat] for heat in heats]
