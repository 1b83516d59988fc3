"""Which schemas are accepted, and that all the output that they then allow is valid by an independent validator."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import os
import random
import re
import shutil
import subprocess
import sys
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import jsonschema
import pydantic
import pytest
import regex
from pydantic import BaseModel, Field

from tenure.gateway.chat.conversation import Conversation, Tool
from tenure.gateway.errors import ApiError
from tenure.gateway.protocols.parts import text_of
from tests.support.chat import TEMPLATES
from tests.support.schemas import ABC, HELLO, INTEGER, STRING, matching, optional, record, refusal
from tests.support.walks import allows, validate, walks

ZOD_FOLDER = Path(__file__).with_name("zod")
ZOD = json.loads((ZOD_FOLDER / "schemas.json").read_text())


@pytest.fixture
def model(chat_model):
    return chat_model(TEMPLATES["hermes"])


def outputs(model, schema, count):
    return [text_of(parts, "text") for parts in walks(model, model.prepare(Conversation(HELLO, schema=schema)), count)]


@pytest.mark.parametrize("name", [name for name in ZOD if "set of strings" not in name])
def test_what_zod_writes_is_enforced(model, name, monkeypatch):
    if "emoji" in name:
        monkeypatch.setattr(jsonschema._keywords, "re", regex)  # Python's own has no `\p`
    is_old = "open" in name.partition(",")[2]  # these targets use draft 4's forms, whatever `$schema` says
    schema = ZOD[name] | ({"$schema": "http://json-schema.org/draft-04/schema#"} if is_old else {})
    for text in outputs(model, ZOD[name], 4):
        validate(text, schema)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("npm"), reason="It needs Node.js.")
def test_the_zod_schemas_are_what_zod_writes(tmp_path):
    shutil.copytree(ZOD_FOLDER, tmp_path, dirs_exist_ok=True)
    subprocess.run(["npm", "install", "--ignore-scripts"], cwd=tmp_path, check=True)
    written = subprocess.run(["node", "generate.js"], cwd=tmp_path, check=True, capture_output=True).stdout
    assert json.loads(written) == ZOD


class Colour(enum.StrEnum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Cat(BaseModel):
    kind: Literal["cat", "kitten"]
    lives: int = Field(9, ge=1, le=9, description="How many are left.", examples=[3], deprecated=True)


class Dog(BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    colour: Colour | None = None


class Sum(BaseModel):
    op: Literal["+"]
    terms: "list[Annotated[Sum | Number, Field(discriminator='op')]]" = Field(max_length=2, description="Terms.")


class Number(BaseModel, extra="allow"):
    op: Literal["n"]


class Point(NamedTuple):
    x: int
    y: int = 0


PYDANTIC = [
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "colour": "red"}),
    (Sum, {"op": "+", "terms": [{"op": "n", "value": 1}, {"op": "+", "terms": []}]}),
    (set[Colour], ["blue", "red"]),
    (frozenset[Annotated[int, Field(ge=1, le=7)]], [1, 3, 7]),
    (tuple[int, str], [1, "a"]),
    (tuple[bool, ...], [True, True]),
    (tuple[()], []),
    (Point, [1]),
    (dict[str, Any], {"a": [None]}),
    (dict[Colour, int], {"red": 1, "blue": 2}),
    (dict[uuid.UUID, bool], {str(uuid.UUID(int=1)): True}),
    (dict[Annotated[str, Field(pattern="^x[a-z]*$", max_length=4)], int], {"xab": 1, "x": 2}),
    (Annotated[dict[str, int], Field(min_length=1, max_length=2)], {"a": 1}),
    (Annotated[decimal.Decimal, Field(max_digits=5, decimal_places=2)], "1.25"),
    (Annotated[float, Field(gt=0, lt=0.5)], 0.001),
    (Annotated[int, Field(ge=-(2**63), le=2**63 - 1, multiple_of=5)], 1_800_000_000_000_000_000),
    (Annotated[str, Field(pattern=r"(?i)^[a-f]{2}$")], "aF"),
    (Annotated[str, Field(json_schema_extra={"x-unit": "m", "format": "made up"})], "anything"),
    (Literal[1, "a", None, True], None),
    (datetime.datetime, "2024-02-29T12:00:00Z"),
    (datetime.date, "2023-12-31"),
    (datetime.time, "23:59:59+01:00"),
    (datetime.timedelta, "P1DT2H"),
    (pydantic.UUID4, "6fa459ea-ee8a-4ca4-894e-db77e160355e"),
    (pydantic.HttpUrl, "https://example.com/a"),
    (pydantic.PostgresDsn, "postgres://example.com/a"),
    (pydantic.IPvAnyAddress, "::1"),
    (ipaddress.IPv4Network, "10.0.0.0/8"),
    (pydantic.SecretStr, "x"),
    (pydantic.Json[list[int]], "[1]"),
    (pydantic.Base64Str, "YQ=="),
    (pydantic.ByteSize, "1 KiB"),
    (pydantic.JsonValue, {"a": 1}),
    (fractions.Fraction, "1/2"),
    (re.Pattern, "a+"),
    (Path, "a/b"),
    (bytes, "x"),
]


@pytest.mark.parametrize(("kind", "example"), PYDANTIC, ids=lambda value: str(value)[:50])
def test_what_pydantic_writes_is_enforced_and_allows_an_ordinary_value(model, kind, example):
    schema = pydantic.create_model("Answer", value=kind).model_json_schema()
    assert allows(model, model.prepare(Conversation(HELLO, schema=schema)), json.dumps({"value": example}))
    for text in outputs(model, schema, 5):
        validate(text, schema)


@pytest.mark.parametrize(
    "extra",
    [
        {"$schema": "https://example.com/own", "$id": "urn:x", "$comment": 1, "title": None, "example": {"$ref": "x"}},
        {"format": "made up", "contentMediaType": "text/html", "contentSchema": {"uniqueItems": True}},
        {"propertyNames": STRING, "uniqueItems": False, "minProperties": 0, "dependencies": {}, "required": False},
        {"discriminator": {"propertyName": "a"}, "nullable": True, "deprecated": True, "x-vendor": {"not": {}}},
        {"x-guidance": {"lenient": True, "whitespace_flexible": True}},
        {"if": {"required": ["a"]}, "minContains": 2, "additionalItems": False, "unevaluatedProperties": True},
        {"then": False, "not": False, "allOf": [], "enum": None, "maxProperties": 2**53},
        {"uniqueItems": True, "pattern": r"(a)\1", "multipleOf": 1e-300},  # these are about other types
        {"$defs": {"unused": {"$ref": "https://example.com/x", "type": "unheard of"}}},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_what_says_nothing_changes_nothing(model, extra):
    plain = record("a", a=INTEGER, b=STRING)
    extra = extra | {"required": ["a"]} if "required" not in extra else extra | {"allOf": [{"required": ["a"]}]}
    grammars = [model.prepare(Conversation(HELLO, schema=s)).sampling.grammar for s in (plain, plain | extra)]
    assert grammars[0].source == grammars[1].source


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}$|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
NARROWED = {
    "one of two required": (ABC | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, [{"a": 1}, {"b": 1, "c": 1}]),
    "overlapping ranges": ({"oneOf": [INTEGER | {"maximum": 5}, INTEGER | {"minimum": 3}]}, [2, 6]),
    "overlapping patterns": ({"oneOf": [matching("^[ab]+$"), matching("^[bc]+$")]}, ["ab", "bc"]),
    "overlapping arrays": ({"oneOf": [{"type": "array", "items": t} for t in (INTEGER, STRING)]}, [[1], ["a", "b"]]),
    "closed objects": (
        {"oneOf": [record(**{name: INTEGER}) | {"additionalProperties": False} for name in "ab"]},
        [{"a": 1}, {"b": 1}],
    ),
    "not": (matching("^[ab]{2}$") | {"not": {"enum": ["aa", "ab"]}}, ["ba", "bb"]),
    "not whole": ({"type": "number", "minimum": 0, "maximum": 2, "not": INTEGER}, [0.5, 1.25]),
    "not both": (ABC | {"not": {"required": ["a", "b"]}}, [{"a": 1}, {"b": 1}, {}]),
    "dependencies": (ABC | {"dependentRequired": {"a": ["b"]}}, [{"a": 1, "b": 1}, {"b": 1}, {}]),
    "draft 7 dependencies": (
        ABC
        | {"$schema": "http://json-schema.org/draft-07/schema#", "dependencies": {"a": record("c", c={"const": 1})}},
        [{"a": 5, "c": 1}, {"c": 5}],
    ),
    "if": (
        record("a", a={"enum": [1, 2]}, b=INTEGER) | {"if": record(a={"const": 1}), "then": {"required": ["b"]}},
        [{"a": 1, "b": 1}, {"a": 2}],
    ),
    "contains": ({"type": "array", "items": INTEGER, "contains": {"const": 7}, "maxContains": 1}, [[7], [7, 8]]),
    "counted": (ABC | {"minProperties": 2, "maxProperties": 2}, [{"a": 1, "c": 1}, {"b": 1, "c": 1}]),
    "overlapping names": (
        record(ab=INTEGER)
        | {"patternProperties": {"^a": {"minimum": 5}, "b$": STRING | {"type": ["integer", "null"]}}},
        [{"ab": 5, "ax": 9, "xb": None}],
    ),
    "parts": (
        {"allOf": [record("a", a=INTEGER), record("b", b=STRING)], "unevaluatedProperties": False},
        [{"a": 1, "b": ""}],
    ),
    "recursion with siblings": (
        record(a={"$ref": "#", "required": ["b"]}, b=INTEGER),
        [{"a": {"a": {"b": 1}, "b": 1}}],
    ),
    "anchor": (record("a", a={"$ref": "#n"}) | {"$defs": {"x": INTEGER | {"$anchor": "n"}}}, [{"a": 1}]),
    "look-ahead in an email": (matching(EMAIL), ["a.b@example.com"]),
    "look-ahead in a decimal": (matching(DECIMAL), ["-123.45", "7"]),
    "word boundary": (matching(r"^a.?\b.?(?<!b)$"), ["a", "a-c"]),
}


@pytest.mark.parametrize("name", NARROWED)
def test_a_constraint_that_llguidance_lacks_is_enforced_and_still_allows_its_ordinary_values(model, name):
    schema, examples = NARROWED[name]
    prepared = model.prepare(Conversation(HELLO, schema=schema))
    assert [example for example in examples if not allows(model, prepared, json.dumps(example))] == []
    for text in outputs(model, schema, 15):
        validate(text, schema)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0"),
        ({"type": "number", "exclusiveMaximum": 1}, "0.99999999999999999"),  # a parser reads it as 1
        (STRING | {"format": "date"}, '"2023-02-29"'),
        (record(a=INTEGER) | {"additionalProperties": STRING}, r'{"\u0061": "x"}'),
        (matching(EMAIL), '"a..b@example.com"'),
        (matching(DECIMAL), '"-."'),
        ({"type": "array", "uniqueItems": True, "items": {"enum": [1, 1.0, 2]}}, "[1, 1]"),
    ],
)
def test_an_invalid_value_that_chance_would_miss_is_not_allowed(model, schema, text):
    with pytest.raises(jsonschema.ValidationError):
        validate(text, schema)
    assert not allows(model, model.prepare(Conversation(HELLO, schema=schema)), text)


def random_schema(chance, depth=0):
    def inner():
        return random_schema(chance, depth + 1)

    pick, names = chance.choice, chance.sample("abc", chance.randint(1, 2))
    pattern = pick(["^a", "@$", "^[abc]+$", r"^(?!a)\w?$", r"^\W(?=\S)", r"^a\b"])
    leaves = [
        lambda: {"type": pick(["string", "integer", "number", "object", "object", "array", ["boolean", "null"]])},
        lambda: {"enum": chance.sample([None, True, 0, 1, 1.5, "a", "abc", "", [], [1], {}, {"a": 1}], 4)},
        lambda: {pick(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): chance.randint(-2, 3)},
        lambda: {pick(["min", "max"]) + pick(["Length", "Items", "Properties"]): chance.randint(0, 2)},
        lambda: pick([{"pattern": pattern}, {"required": names}, {"dependentRequired": {"a": names}}]),
    ]
    branches = [
        lambda: {"properties": {name: inner() for name in names}},
        lambda: {pick(["allOf", "anyOf", "oneOf", "oneOf", "prefixItems"]): [inner(), inner()]},
        lambda: {pick(["not", "not", "items", "additionalProperties", "contains", "propertyNames"]): inner()},
        lambda: pick([{"if": inner(), "then": inner(), "else": inner()}, {"patternProperties": {pattern: inner()}}]),
    ]
    parts = [pick(leaves + branches * (2 - depth))() for _ in range(chance.randint(1, 3))]
    return {keyword: value for part in parts for keyword, value in part.items()}


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.long)])
def test_keywords_in_any_combination_are_enforced_or_refused(model, count):
    chance, refused = random.Random(0), []
    for schema in (random_schema(chance) for _ in range(count)):
        try:
            for text in outputs(model, schema, 4):
                validate(text, schema)
        except ApiError as error:
            refused.append(str(error))
    assert len(refused) < count / 5  # many of those contradict themselves
    assert [message for message in refused if not re.search("`.+` at #", message)] == []


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (pydantic.TypeAdapter(set[str]).json_schema(), "uniqueItems"),
        (ZOD["zod 3 set of strings, jsonSchema7"]["properties"]["value"], "uniqueItems"),
        (matching(r"^(a)\1$"), "pattern"),
        (matching("(unclosed"), "pattern"),
        (INTEGER | {"not": {"multipleOf": 2}}, "not"),
        ({"oneOf": [ABC, ABC]}, "oneOf"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"$ref": "https://example.com/schema.json"}, "$ref"),
        ({"$ref": "#/nowhere"}, "$ref"),
        ({"$ref": "#/properties/a~1b"}, "$ref"),
        ({"enum": [2**53 + 1]}, "enum"),
        ({"type": "text"}, "type"),
        ({"maxLength": "5"}, "maxLength"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "maximum"),
    ],
)
def test_a_refusal_names_the_keyword_its_place_and_its_tool(model, schema, keyword):
    whole, place = record(["a/b"], **{"a/b": schema}), f"`{keyword}` at #/properties/a~1b/{keyword} "
    assert place in refusal(model, Conversation(HELLO, schema=whole))
    message = refusal(model, Conversation(HELLO, [Tool("fine", "", ABC), Tool("odd", "", whole)], "required"))
    assert (place in message, "'odd'" in message) == (True, True)
    assert model.prepare(Conversation(HELLO, [Tool("odd", "", whole)])).sampling.grammar is None


def ring(name, length):
    return {f"{name}{n}": record(next={"$ref": f"#/$defs/{name}{(n + 1) % length}"}) for n in range(length)}


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(40)]},
        {"oneOf": [{"const": n % 9} for n in range(5000)]},
        pytest.param(
            {"$defs": ring("a", 161) | ring("b", 164), "allOf": [{"$ref": "#/$defs/a0"}, {"$ref": "#/$defs/b0"}]},
            marks=pytest.mark.long,
        ),
        {"required": [f"a{n}" for n in range(20_000)]},
        {"contains": INTEGER, "minContains": 10**9},
        {"not": matching("a.{30}$")},
        matching(r"\p{L}?" * 1000),
    ],
    ids=["unions", "oneOf", "rings", "required", "contains", "automaton", "classes"],
)
def test_a_small_schema_that_would_take_huge_work_is_refused(model, schema):
    assert "too complex" in refusal(model, Conversation(HELLO, schema=schema))


@pytest.mark.parametrize("value", [{}, {"p3": 1}])
def test_too_few_properties_are_not_allowed(model, value):
    prepared = model.prepare(Conversation(HELLO, schema=optional(6) | {"minProperties": 2}))
    assert not allows(model, prepared, json.dumps(value))


def test_a_pattern_that_would_make_a_backtracking_matcher_hang_is_enforced(model):
    assert set(outputs(model, {"enum": ["a" * 80 + "!", "aa"], "pattern": "^(a+)+$"}, 3)) == {'"aa"'}


def test_the_grammars_do_not_depend_on_the_order_of_hashes():
    code = (
        "import json, sys; from tenure.gateway.chat.schemas.narrowing import Narrower;"
        "print([Narrower().answer(schema) for schema in json.load(sys.stdin)])"
    )
    schemas = [schema for schema, _ in NARROWED.values()] + [ZOD[name] for name in ZOD if "record" in name]
    written = {
        subprocess.check_output(
            [sys.executable, "-c", code], input=json.dumps(schemas).encode(), env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(written) == 1
