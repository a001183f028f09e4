"""What a schema or a regular expression lets a model write."""

import contextlib
import json
import re
from typing import Annotated, Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from tiny import END

from forerun import Engine, ForerunError, Sampling
from forerun.models.model import Model
from forerun.sampling.constraint import Constraint, Grammar
from forerun.sampling.grammar import answer_rules
from forerun.sampling.schemas import close_objects


class Cat(BaseModel):
    kind: Literal["cat"]
    purrs: bool


class Dog(BaseModel):
    kind: Literal["dog"]
    barks: bool


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    strays: list[Cat] = Field(max_length=1)
    guard: Dog | None


@pytest.fixture(scope="module")
def accepts(target):
    model = Model(target)

    def check(text, **options):
        grammar = Grammar(model, answer_rules(Sampling(**options)), None)
        return bool(Constraint(grammar, [0]).allowed(tuple(text.encode()))[END])

    return check


def test_a_pydantic_models_answer_has_its_fields_once_each_at_every_level(target):
    def keys_of(pairs):
        assert [name for name, _ in pairs] in [list(kind.model_fields) for kind in (Cat, Dog, Home)]
        return dict(pairs)

    eager = {ord(","): 20}
    samplings = [Sampling(json_schema=Home.model_json_schema(), seed=seed, logit_bias=eager) for seed in range(6)]
    for output in Engine(target, "off").generate_batch(["x"] * 6, samplings):
        assert output.finish_reason == "stop"
        Home.model_validate(json.loads(output.text, object_pairs_hook=keys_of))


def having(*names, **more):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}, **more}


BASE = {"$defs": {"base": having("a")}}
INNER = [{"properties": {"in": having(name)}} for name in "ab"]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (having("a"), '{"a": 1}', '{"a": 1, "z": 1}'),
        (having("a", additionalProperties=True), '{"a": 1, "z": 1}', '{"a": 1, "a": 1}'),
        (having("a", additionalProperties=having("b")), '{"z": {"b": 1}}', '{"z": {"z": 1}}'),
        (having("a", required=["b"]), '{"a": 1, "b": "x"}', '{"b": 1, "z": 1}'),
        (having("a", patternProperties={"^z": {"type": "null"}}), '{"z": null}', '{"z": 1}'),
        ({"type": "object"}, '{"z": 1}', "[]"),
        (having(), '{"z": 1}', "[]"),
        ({"allOf": [having("a"), having("b")]}, '{"a": 1, "b": 1}', '{"a": 1, "z": 1}'),
        ({"allOf": [{"$ref": "#/$defs/base"}], **BASE}, '{"a": 1}', '{"z": 1}'),
        (having("b", **BASE, **{"$ref": "#/$defs/base"}), '{"b": 1, "a": 1}', '{"z": 1}'),
        (having("a", "b", anyOf=[{"required": ["a"]}, {"required": ["b"]}]), '{"b": 1}', '{"b": 1, "z": 1}'),
        ({"allOf": INNER}, '{"in": {"a": 1, "b": 1}}', '{"z": 1}'),
        ({"type": "array", "prefixItems": [having("a")]}, '[{"a": 1}]', '[{"z": 1}]'),
        ({"properties": {"next": {"$ref": "#"}}}, '{"next": {"next": {}}}', '{"next": {"z": 1}}'),
        ({"const": having("a")}, json.dumps(having("a")), "{}"),
        (having("properties", "additionalProperties"), '{"properties": 1}', '{"z": 1}'),
    ],
)
def test_an_object_is_closed_unless_its_schema_says_otherwise(accepts, schema, good, bad):
    assert (accepts(good, json_schema=schema), accepts(bad, json_schema=schema)) == (True, False)


NAMES = st.sampled_from("ab")
SCHEMAS = st.recursive(
    st.sampled_from([{}, {"type": "integer"}, {"const": 1}, {"const": 2}, {"$ref": "#/$defs/shared"}]),
    lambda inner: st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(NAMES, inner),
            "required": st.lists(NAMES, unique=True),
            "additionalProperties": inner,
            **{name: st.lists(inner, min_size=1, max_size=2) for name in ("allOf", "anyOf", "oneOf")},
        },
    ),
    max_leaves=8,
)
VALUES = st.recursive(st.integers(1, 2), lambda inner: st.dictionaries(st.sampled_from("abz"), inner), max_leaves=4)


@given(SCHEMAS, st.lists(VALUES, min_size=5, max_size=5))
def test_an_answer_to_the_closed_schema_answers_the_given_one(schema, values):
    schema = {**schema, "$defs": {"shared": having("a")}}
    given_one, closed = map(jsonschema.Draft202012Validator, (schema, close_objects(schema)))
    for value in values:
        assert given_one.is_valid(value) or not closed.is_valid(value)


KEYWORDS = st.sampled_from(["properties", "required", "$ref", "$id", "allOf", "oneOf", "items", "enum", "a"])
JUNK = st.recursive(
    st.sampled_from([None, True, 1, "a", "#", "#/allOf/0", "#/properties/a", "a#/items"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=4),
)


@given(st.dictionaries(KEYWORDS, JUNK))
def test_any_json_is_closed_or_refused_and_is_left_as_it_was(schema):
    before = json.dumps(schema)
    with contextlib.suppress(ForerunError):
        assert close_objects(schema).keys() >= schema.keys()
    assert json.dumps(schema) == before


def test_closing_gives_up_on_references_that_would_take_quadratic_time():
    links = {str(number): having(f"p{number}", **{"$ref": f"#/$defs/{number + 1}"}) for number in range(2000)}
    with pytest.raises(ForerunError, match="too many ways"):
        close_objects({"$defs": links})


@pytest.mark.parametrize("regex", [r"\w", r"\W", r"\d", r"\D", r"\s", r"\S", r"[^\w]", r"[\d\s]", r"\\w|a"])
def test_classes_are_pythons(accepts, regex):
    for text in [*"aé_7٣²½Ⅷ中-€ \n\x1c\xa0\u2003\u0301\u203f", "\\w"]:
        assert accepts(text, regex=regex) == bool(re.fullmatch(regex, text)), text


def test_anchors_and_escaped_angle_brackets_are_pythons(accepts):
    assert accepts("<a>", regex=r"\A\<a[\>]\Z")


def test_a_word_may_have_accents_but_no_letter_that_python_lacks(accepts):
    assert accepts(" café", regex=r" \w+")
    assert not accepts("\U00011f04", regex=r"\w")  # new in Unicode 15


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": r"[^\s\S]"}, "no text can match it$"),
        ({"json_schema": {"type": "Object"}}, "enforced: failed to compile JSON schema: Invalid type: Object$"),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "may overlap: use anyOf"),
        ({"json_schema": {"oneOf": [having("a", required=["a"]), having("a", "b", required=["b"])]}}, "may overlap"),
        ({"json_schema": {"oneOf": [having("a"), {"type": "object", "required": ["b"]}]}}, "may overlap"),
    ],
)
def test_a_refusal_is_in_the_users_terms(accepts, options, cause):
    with pytest.raises(ForerunError, match=cause):
        accepts("", **options)
