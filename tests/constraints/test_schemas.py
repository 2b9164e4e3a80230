import datetime
import enum
import ipaddress
import itertools
import json
import uuid
from fractions import Fraction
from typing import Annotated, Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft7Validator, Draft202012Validator
from pydantic import UUID7, BaseModel, Field, HttpUrl, IPvAnyAddress

from llm_server.constraints import check_constraint, to_schema, verify
from llm_server.errors import GatewayError
from tests.constraints.drawing import allows, drawn, of_schema


class Colour(enum.Enum):
    RED = "红"
    GREEN = "绿"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=99.5)


class Owner(BaseModel):
    姓名: str = Field(min_length=1, max_length=5)
    phone: str = Field(pattern=r"^\d{3}-\d{4}$")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    colours: set[Colour] = set()
    place: tuple[int, str] | None = None
    scores: dict[str, int] = {}
    friend: "Owner | None" = None


class Formats(BaseModel):
    day: datetime.date
    moment: datetime.datetime
    hour: datetime.time
    span: datetime.timedelta
    key: uuid.UUID
    old: ipaddress.IPv4Address
    new: ipaddress.IPv6Address
    link: HttpUrl
    timed: UUID7
    either: IPvAnyAddress


@pytest.mark.parametrize("model", [Owner, Formats])
def test_pydantic_accepts_whatever_the_grammar_allows(model):
    constraint = of_schema(model.model_json_schema())
    for text in drawn(constraint, 60):
        model.model_validate_json(text)
        verify(constraint, text)


def test_grammar_allows_what_pydantic_writes():
    friend = Owner(姓名='"\n😀', phone="000-0000", pet=Dog(kind="dog", weight=0.25), colours=set(Colour))
    owner = Owner(姓名="李雷", phone="555-0100", pet=Cat(kind="cat", lives=9), place=(-3, ""), friend=friend)
    allowed = allows(of_schema(Owner.model_json_schema()))
    assert allowed(owner.model_dump_json()) and allowed(owner.model_dump_json(indent=2))
    assert allowed(owner.model_dump_json(exclude_defaults=True))


def test_set_of_free_values_is_taken_and_a_repeated_item_is_an_error():
    class Tagged(BaseModel):
        tags: set[str]

    constraint = of_schema(Tagged.model_json_schema())
    assert allows(constraint)('{"tags": ["a", "b"]}')
    verify(constraint, '{"tags": ["a", "b"]}')
    with pytest.raises(GatewayError, match="uniqueItems"):
        verify(constraint, '{"tags": ["a", "a"]}')


def keywords(**optional):
    return st.fixed_dictionaries({}, optional=optional)


def typed(kind, **optional):
    return keywords(**optional).map(lambda schema: {"type": kind, **schema})


SIZES, NAMES = st.integers(0, 3), st.sampled_from(["a", "b", "ab"])
BOUNDS = st.integers(-12, 120) | st.sampled_from([0.5, -2.25, 99.99])
VALUES = [
    None,
    True,
    0,
    1,
    7,
    -3,
    2.5,
    "",
    "a",
    "b1",
    [],
    [1],
    ["a", "a"],
    {},
    {"a": 1},
    {"a": "a", "b": None},
]
LEAVES = st.one_of(
    st.sampled_from([True, False, {"type": ["boolean", "null"]}, {"type": "object"}]),
    st.builds(lambda values: {"enum": values}, st.lists(st.sampled_from(VALUES), min_size=1, max_size=4)),
    typed("integer", minimum=BOUNDS, exclusiveMaximum=BOUNDS, multipleOf=st.sampled_from([2, 5, 7])),
    typed("number", exclusiveMinimum=BOUNDS, maximum=BOUNDS, multipleOf=st.sampled_from([0.25, 10])),
    typed("string", minLength=SIZES, maxLength=SIZES, pattern=st.sampled_from(["^a", r"\d$", '["\\\\\n]'])),
)
SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        typed(
            "array",
            items=inner,
            prefixItems=st.lists(inner, min_size=1, max_size=2),
            minItems=SIZES,
            maxItems=SIZES,
            uniqueItems=st.booleans(),
        ),
        typed(
            "object",
            properties=st.dictionaries(NAMES, inner, max_size=3),
            required=st.lists(NAMES, max_size=2, unique=True),
            additionalProperties=inner,
            patternProperties=st.dictionaries(st.just("^a"), inner),
            propertyNames=st.sampled_from([{"maxLength": 1}, {"enum": ["a", "c"]}]),
            minProperties=SIZES,
            maxProperties=st.integers(1, 4),
            dependentRequired=st.dictionaries(NAMES, st.lists(NAMES, max_size=2, unique=True), max_size=2),
        ),
        st.dictionaries(
            st.sampled_from(["anyOf", "oneOf", "allOf"]), st.lists(inner, min_size=1, max_size=3), min_size=1
        ),
        st.builds(lambda kept, barred: {"allOf": [kept], "not": barred}, inner, inner),
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=120, database=None)
@given(SCHEMAS)
@pytest.mark.slow
def test_accepted_schema_holds_for_every_drawn_text_and_the_check_agrees_with_jsonschema(schema):
    constraint, judge = of_schema(schema), Draft202012Validator(schema)
    try:
        check_constraint(constraint, "schema")
    except GatewayError as error:
        assert error.status == 400
        return
    for text in drawn(constraint, 12):
        if not judge.is_valid(json.loads(text)):
            assert '"uniqueItems": true' in json.dumps(schema)
            with pytest.raises(GatewayError):
                verify(constraint, text)
    for value in VALUES:
        if judge.is_valid(value):
            verify(constraint, json.dumps(value))
        else:
            with pytest.raises(GatewayError):
                verify(constraint, json.dumps(value))


@settings(derandomize=True, deadline=None, max_examples=20, database=None)
@given(BOUNDS, BOUNDS, st.sampled_from([None, 1, 0.25, 5, 7]), st.booleans())
@pytest.mark.slow
def test_grammar_allows_exactly_the_numbers_within_bounds(low, width, step, bounded):
    high = low + abs(width) + 8 if bounded or step == 7 else None
    schema = {"type": "number", "exclusiveMinimum": low, "maximum": high, "multipleOf": step}
    allowed = allows(of_schema(schema))
    for number in [n / 4 for n in range(-60, 1000)] + [99.99, 99.991, 12345.0]:
        fits = low < number and (high is None or number <= high)
        fits = fits and (step is None or Fraction(number) % Fraction(step) == 0)
        assert allowed(str(number).removesuffix(".0")) == fits, number


FIELDS = ["street", "city", "zip", "country"]
SOME_FIELDS = st.lists(st.sampled_from(FIELDS), max_size=2, unique=True)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    keywords(
        required=SOME_FIELDS,
        minProperties=st.integers(0, 4),
        maxProperties=st.integers(0, 5),
        dependencies=st.dictionaries(st.sampled_from(FIELDS), SOME_FIELDS),
    )
)
def test_grammar_allows_exactly_the_sets_of_properties_that_counts_and_dependencies_do(limits):
    schema = {"properties": {name: {"const": 1} for name in FIELDS}, "additionalProperties": False} | limits
    values = [dict.fromkeys(names, 1) for size in range(5) for names in itertools.combinations(FIELDS, size)]
    valid = list(filter(Draft7Validator(schema).is_valid, values))
    if valid:
        allowed = allows(of_schema(schema))
        assert [value for value in values if allowed(json.dumps(value))] == valid
    else:
        with pytest.raises(GatewayError, match="no reply can satisfy"):
            check_constraint(of_schema(schema), "schema")


def test_pattern_that_counts_words_is_held_and_its_length_is_checked_afterwards():
    summary = {"type": "string", "pattern": r"^(\w+ ){0,79}\w+$", "maxLength": 900}
    code = {"type": "string", "pattern": "^[A-Z]+$", "maxLength": 3}
    constraint = of_schema({"prefixItems": [summary, code], "items": False})
    allowed = allows(constraint)
    assert allowed(json.dumps(["incomprehensibilities " * 30 + "end", "ABC"]))
    assert not allowed(json.dumps(["a " * 80 + "a"])) and not allowed('["a", "ABCD"]')
    with pytest.raises(GatewayError, match="maxLength"):
        verify(constraint, json.dumps(["a" * 901]))


ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": r"\d{2}"}, "a12b", "a1b2"),
        ({"type": "string", "pattern": '^["\\\\\t]+$'}, '"\\\t', "t"),
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        ({"type": "string", "format": "email", "maxLength": 8}, "ab@cd.ef", "abc@de.fg"),
        ({"type": "string", "format": "uri", "maxLength": 500}, "http://10.0.0.1:80/a%20b#c", 1),
        ({"type": "string", "pattern": "^[a-z]+$", "maxLength": 65535}, "abc", "ab1"),
        ({"type": "string", "maxLength": 2}, "😀😀", "abc"),
        ({"type": "string", "minLength": 2050, "maxLength": 4321}, "a" * 4321, "a" * 4322),
        ({"type": "string", "minLength": 2050, "maxLength": 2**31}, "a" * 2050, "a" * 2049),
        ({"type": "array", "items": {"const": 0}, "maxItems": 2100}, [0] * 2100, [0] * 2101),
        ({"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}, 2**53 - 1, 2**53),
        ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 12.5, -1),
        ({"type": "number", "multipleOf": 0.01}, 0.07, 0.075),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"type": "string", "nullable": True, "description": None}, None, 1),
        ({"type": "array", "items": [{"type": "null"}], "additionalItems": False}, [None], [None, 1]),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"enum": [1, "1", {"a": [True]}], "not": {"const": 1}}, "1", True),
        ({"oneOf": [{"const": f"c{n}", "title": "A country"} for n in range(999)]}, "c998", "c999"),
        ({"type": "integer", "enum": list(range(3000))}, 2999, 3000),
        ({"type": "object"}, {"a": [1.5, {"b": None}]}, []),
        (
            {"properties": {"a": {"const": 1}}, "additionalProperties": {"type": "null"}},
            {"ab": None},
            {"a": None},
        ),
        (
            {"patternProperties": {"^x": {"type": "null"}}, "additionalProperties": False},
            {"x1": None},
            {"y": None},
        ),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "items": {"$ref": "#"}, "type": "array"},
            [[]],
            [1],
        ),
        ({"$ref": "#/definitions/a~1b%20c", "definitions": {"a/b c": {"type": "null"}}}, None, 1),
        (
            {"oneOf": [{"required": ["a"]}, {"required": ["b"]}], "type": "object", "properties": {}},
            {"a": 1},
            {},
        ),
        ({"allOf": [{"properties": {"a": {"minimum": 3}}}, {"required": ["a"]}]}, {"a": 3}, {"a": 2}),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_schema_is_held(schema, good, bad):
    constraint = of_schema(schema)
    good, bad = json.dumps(good), json.dumps(bad)
    allowed = allows(constraint)
    assert allowed(good) and not allowed(bad)
    verify(constraint, good)
    with pytest.raises(GatewayError) as caught:
        verify(constraint, bad)
    assert (caught.value.status, caught.value.code) == (502, "constraint_violated")


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"$ref": "other.json#/a"}, "nothing is ever fetched"),
        ({"$ref": "#/$defs/missing"}, "'#/$defs/missing'"),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "leads back to itself"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no reply can satisfy"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "no reply can satisfy"),
        ({"properties": {"tags": {"contains": {}}}}, "$.tags, a grammar cannot enforce 'contains'"),
        ({"properties": {"a": {"pattern": r"(.)\1"}}}, "#/properties/a/pattern, the pattern has the backref"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "'oneOf'"),
        ({"type": "string", "not": {"const": "a"}}, "'not'"),
        ({"if": {"type": "string"}, "then": {"minLength": 1}}, "'if'"),
        ({"type": "array", "contains": {"const": 1}}, "'contains'"),
        ({"type": "object", "minProperties": 2}, "'minProperties'"),
        ({"type": "object", "dependencies": {"a": {"maxProperties": 1}}}, "'dependencies'"),
        ({"type": "object", "dependencies": {"a": 1}}, "#/dependencies/a"),
        ({"properties": {f"p{n}": {} for n in range(200)}, "maxProperties": 99}, "too many combinations"),
        ({"type": "integer", "multipleOf": 7}, "'multipleOf'"),
        ({"type": "str"}, "'type' at #"),
        ({"properties": {"a": {"required": True}}}, "'required' at #/properties/a"),
        ({"maxLength": -1}, "'maxLength'"),
        ([], "must be an object"),
    ],
)
def test_what_a_grammar_cannot_guarantee_is_refused_by_name(schema, named):
    with pytest.raises(GatewayError) as caught:
        check_constraint(of_schema(schema), "response_format")
    assert (caught.value.status, caught.value.param) == (400, "response_format")
    assert named in caught.value.message


KEYWORDS = """type enum const $ref items prefixItems properties required anyOf oneOf allOf not pattern format
minimum exclusiveMaximum multipleOf minLength maxItems minItems patternProperties propertyNames
additionalProperties dependencies uniqueItems"""
SCRAPS = [None, True, -1, 0, 2, 1e-300, 1e300, 10**400, "", "#", "#/items", "string", "(", "date"]
JUNK = st.recursive(
    st.sampled_from(SCRAPS),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(JUNK)
def test_malformed_schema_is_a_400_or_else_holds(schema):
    try:
        check_constraint(of_schema(schema), "schema")
    except GatewayError as error:
        assert error.status == 400
    else:
        for text in drawn(of_schema(schema), 4):
            verify(of_schema(schema), text)


def test_whitespace_is_bounded_unless_the_caller_sets_it():
    schema = {"type": "array", "items": {"const": 1}}
    assert not allows(of_schema(schema))("[1,   1]")
    assert allows(of_schema(schema, r"\s{0,12}"))("[1,   1]")
    assert not allows(of_schema(schema, r"\s{0,12}"))("[1,\f1]")
    assert not allows(of_schema(schema, ""))("[1, 1]")
    with pytest.raises(GatewayError, match="whitespace"):
        check_constraint(of_schema(schema, "x"), "schema")


def test_engines_get_a_schema_with_no_address_to_follow():
    schema = {"$id": "a.json", "$schema": "b.json", "items": {"$ref": "a.json#/x"}, "x": {"type": "null"}}
    assert to_schema(of_schema(schema)) == {
        "items": {"$ref": "#/$defs/d0"},
        "$defs": {"d0": {"type": "null"}},
    }


@pytest.mark.parametrize(
    "text", ["", "NaN", "1 2", "prose", '"\\ud800"', "[" * 100_000], ids=lambda text: text[:9]
)
def test_reply_that_is_not_json_is_an_error(text):
    with pytest.raises(GatewayError) as caught:
        verify(of_schema({}), text)
    assert caught.value.status == 502
