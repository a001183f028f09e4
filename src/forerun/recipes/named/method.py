"""A recipe with what a reader should know of it, and shorthand for its parts."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from forerun.recipes.recipe import Recipe
from forerun.recipes.registry import find_part
from forerun.verifying.base import Verifier

Table = dict[str, Any]

_NEEDS = {
    "draft-model": "a draft model",
    "trained": "a trained drafter",
    **dict.fromkeys(("estimated", "predicted-chain", "judge"), "a trained head"),
    "datastore": "an index",
    "prediction": "a prediction",
    "consensus": "several samples",
    **dict.fromkeys(
        ("view", "searched-skips", "nearest-skips", "online-skips", "programmed-skips", "dynamic-exit"),
        "the native back end",
    ),
}


class Method(NamedTuple):
    recipe: Recipe
    does: str
    paper: str
    differs: str

    @property
    def guarantee(self) -> str:
        verifier: Any = self.recipe.verifier
        verifier = verifier["part"] if isinstance(verifier, Mapping) else verifier
        return str((verifier if isinstance(verifier, Verifier) else find_part(verifier, Verifier)).guarantee)

    @property
    def needs(self) -> list[str]:
        drafter = self.recipe.drafter
        if isinstance(drafter, Mapping) and drafter.get("part") == "planner":  # it takes what there is
            return []
        return list(dict.fromkeys(_needs([drafter, self.recipe.verifier, self.recipe.target])))


def _needs(value: object) -> Iterator[str]:
    if isinstance(value, Mapping) and not value.get("optional"):
        if need := "a draft model" if value.get("name") == "draft" else _NEEDS.get(value.get("part", "")):
            yield need
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _needs(each)


def method(
    name: str,
    drafter: Table,
    does: str,
    paper: str = "",
    differs: str = "",
    verifier: str | Table = "keyed",
    target: Table | None = None,
) -> Method:
    return Method(Recipe(name=name, drafter=drafter, verifier=verifier, target=target), does, paper, differs)


def part(kind: str | type, /, **settings: Any) -> Table:
    return {"part": kind, **settings}


def chain(source: Table, length: int, **settings: Any) -> Table:
    return part("chain", sources=[source], length=length, **settings)


def best_first(source: Table, nodes: int, **settings: Any) -> Table:
    return part("best-first", source=source, nodes=nodes, **settings)


def branching(source: Table, *children: int, **settings: Any) -> Table:
    return part("fixed-tree", source=source, paths=list(map(list, product(*map(range, children)))), **settings)


def given(sample: bool = False, **for_a_model: Any) -> Table:
    """Whichever kind of drafter the engine's draft is."""
    return part("trained", sample=sample, optional=True, otherwise=[part("draft-model", sample=sample, **for_a_model)])


MODEL, SAMPLED_MODEL, SUFFIX = part("draft-model"), part("draft-model", sample=True), part("suffix")
GIVEN = given()
