"""Closes a JSON schema's objects, so that a model writes the properties that are listed and invents none.

JSON Schema lets an object have any other property unless it says not to. An answer to the closed schema is always an
answer to the given one.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from forerun.errors import ForerunError

Schema = dict[str, Any]

_COMBINATORS = ("allOf", "anyOf", "oneOf")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_VALUE_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties")
# With any of these, the author has said something of other properties, or the object may need some.
_OPEN_KEYWORDS = (
    *("additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "const", "enum"),
    *("dependencies", "dependentRequired", "dependentSchemas", "then", "else"),
)
_SHAPE_KEYWORDS = ("properties", "required", "minProperties", "patternProperties", "const", "enum", *_VALUE_KEYWORDS)
_MOST_VISITS = 200_000  # a fraction of a second; references can make the work grow with the square of the size


def close_objects(schema: Mapping[str, Any]) -> Schema:
    """Returns a copy."""
    root: Schema = json.loads(json.dumps(schema))
    _Closer(root).run()
    return root


class _Closer:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._visits = 0
        self._left_open: set[int] = set()  # the ids of schemas that describe an object together with others
        self._anchors: dict[str, Schema] = {}

    def run(self) -> None:
        """Closes the root's objects in place."""
        self._find_anchors()
        nodes = self._reach([self._root], self._within)
        for node in nodes:
            if _is_intersection(node):
                self._leave_open(self._parts([node]))
            # Closing the branches could hide that an answer fits two of them.
            branches = _schemas_in(node.get("oneOf"))
            if not self._are_distinct(branches):
                self._left_open.update(map(id, self._reach(branches, self._within)))
        closable = [node for node in nodes if id(node) not in self._left_open]
        listings = [_listed_names(self._parts([node]) if _is_intersection(node) else [node]) for node in closable]
        for node, names in zip(closable, listings, strict=True):
            if names:
                node["properties"] = dict.fromkeys(names, True) | node.get("properties", {})
                node["additionalProperties"] = False

    def _find_anchors(self) -> None:
        for node in self._reach([self._root], _subschemas):
            for keyword, prefix in (("$id", ""), ("id", ""), ("$anchor", "#")):
                name = node.get(keyword)
                if isinstance(name, str):
                    self._anchors[prefix + name] = node

    def _leave_open(self, parts: list[Schema]) -> None:
        """All but the first, which is closed for them all, and whatever lies in a value that two of them describe."""
        self._left_open.update(map(id, parts[1:]))
        values = defaultdict[str | None, list[Schema]](list)  # None stands for values that have no name
        for part in parts:
            for name, value in _mapping(part.get("properties")).items():
                values[name] += _schemas_in(value)
            values[None] += [value for keyword in _VALUE_KEYWORDS for value in _schemas_in(part.get(keyword))]
        shared = [value for group in values.values() if len(group) > 1 for value in group]
        if any(isinstance(part.get("additionalProperties"), dict) for part in parts):  # it may describe any of them
            shared = [value for group in values.values() for value in group]
        within = self._reach(shared, self._within)
        self._left_open.update(map(id, within))

    def _are_distinct(self, branches: list[Schema]) -> bool:
        """Whether no array fits two of them, by their types, and no object, by their types or a required constant."""
        groups = [self._reach([branch], self._binding) for branch in branches]
        arrays = [parts for parts in groups if all(_may_be(part, "array", list) for part in parts)]
        objects = [parts for parts in groups if all(_may_be(part, "object", dict) for part in parts)]
        tags = defaultdict[str, list[set[str]]](list)  # for each branch, the values that it lets the property have
        for parts in objects:
            for name, constants in dict(pair for part in parts for pair in _required_constants(part)).items():
                tags[name].append(constants)
        is_tagged = any(
            len(sets) == len(objects) and len(set().union(*sets)) == sum(map(len, sets)) for sets in tags.values()
        )
        return len(arrays) < 2 and (len(objects) < 2 or is_tagged)

    def _binding(self, node: Schema) -> list[Schema]:
        """The schemas that each of its values must fit too."""
        return [*self._target(node), *_schemas_in(node.get("allOf"))]

    def _parts(self, nodes: list[Schema]) -> list[Schema]:
        """These schemas, and all others that describe the same value."""
        return self._reach(nodes, lambda node: [*self._target(node), *_members(node)])

    def _within(self, node: Schema) -> list[Schema]:
        return [*_subschemas(node), *self._target(node)]

    def _reach(self, start: list[Schema], neighbours: Callable[[Schema], Iterable[Schema]]) -> list[Schema]:
        """All schemas that can be reached from these, depth first. Raises ForerunError when the work is too much."""
        found: dict[int, Schema] = {}
        waiting = start[::-1]
        while waiting:
            node = waiting.pop()
            self._visits += 1
            if id(node) not in found:
                found[id(node)] = node
                self._visits += len(_mapping(node.get("properties")))
                waiting += list(neighbours(node))[::-1]
            if self._visits > _MOST_VISITS:
                raise ForerunError("the schema combines its parts in too many ways: simplify it")
        return list(found.values())

    def _target(self, node: Schema) -> list[Schema]:
        """What its $ref names, if that is in this schema."""
        reference = node.get("$ref")
        if not isinstance(reference, str):
            return []
        if reference in self._anchors:
            return [self._anchors[reference]]
        base, _, pointer = reference.partition("#")
        place: Any = self._anchors.get(base) if base else self._root
        for step in unquote(pointer).split("/")[1:]:
            members = {str(i): item for i, item in enumerate(place)} if isinstance(place, list) else _mapping(place)
            self._visits += len(place) if isinstance(place, list) else 1
            place = members.get(step.replace("~1", "/").replace("~0", "~"))
        return [place] if isinstance(place, dict) else []


def _is_intersection(node: Schema) -> bool:
    """Whether several schemas describe its value at once. Each of them alone may list only some properties."""
    descriptions = len(_schemas_in(node.get("allOf"))) + len(node.keys() & {"$ref", "anyOf", "oneOf"})
    if any(keyword in node for keyword in _SHAPE_KEYWORDS):
        descriptions += 1
    return descriptions > 1


def _listed_names(parts: list[Schema]) -> list[str]:
    """The properties of the closed object, or none if it must stay open."""
    if any(keyword in part for part in parts for keyword in _OPEN_KEYWORDS):
        return []
    if not all(isinstance(part.get("properties", {}), dict) for part in parts):
        return []
    names = [name for part in parts for name in part.get("properties", {})]
    if not names:  # a free-form object
        return []
    names = list(dict.fromkeys([*names, *(name for part in parts for name in _required(part))]))
    fewest = [part["minProperties"] for part in parts if isinstance(part.get("minProperties"), int | float)]
    return names if max(fewest, default=0) <= len(names) else []


def _may_be(node: Schema, name: str, kind: type) -> bool:
    types = node.get("type", name)
    is_named = name in types if isinstance(types, list) else types == name
    return is_named and isinstance(node.get("const", kind()), kind)


def _required_constants(node: Schema) -> Iterator[tuple[str, set[str]]]:
    for name in _required(node):
        value = _mapping(_mapping(node.get("properties")).get(name))
        constants = [value["const"]] if "const" in value else value.get("enum")
        if isinstance(constants, list):
            yield name, set(map(json.dumps, constants))


def _required(node: Schema) -> list[str]:
    names = node.get("required")
    return list(dict.fromkeys(name for name in names if isinstance(name, str))) if isinstance(names, list) else []


def _subschemas(node: Schema) -> list[Schema]:
    named = [value for keyword in _MAPS_OF_SCHEMAS for value in _mapping(node.get(keyword)).values()]
    others = [value for keyword in _VALUE_KEYWORDS for value in _schemas_in(node.get(keyword))]
    return [*_schemas_in(named), *others, *_members(node)]


def _members(node: Schema) -> list[Schema]:
    return [member for keyword in _COMBINATORS for member in _schemas_in(node.get(keyword))]


def _schemas_in(value: object) -> list[Schema]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
