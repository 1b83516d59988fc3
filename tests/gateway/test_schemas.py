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

from tenure.gateway.chat.conversation import Conversation, Tool, Turn
from tenure.gateway.errors import ApiError
from tenure.gateway.protocols.parts import text_of
from tests.support.chat import TEMPLATES, ChatModel
from tests.support.servers import END_TOKEN
from tests.support.walks import allowed, allows, validate, walks

HELLO = [Turn("user", "Hello")]
ZOD_FOLDER = Path(__file__).with_name("zod")
ZOD = json.loads((ZOD_FOLDER / "schemas.json").read_text())
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def matching(pattern, **more):
    return STRING | {"pattern": pattern} | more


@pytest.fixture
def model(chat_model):
    return chat_model(TEMPLATES["hermes"])


def outputs(model, schema, count):
    return [text_of(parts, "text") for parts in walks(model, model.prepare(Conversation(HELLO, schema=schema)), count)]


def refusal(model, conversation):
    with pytest.raises(ApiError) as raised:
        model.prepare(conversation)
    assert (raised.value.status, raised.value.code) == (400, "unsupported_schema")
    return str(raised.value)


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


ABC = record(a=INTEGER, b=INTEGER, c=INTEGER)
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


def optional(count, prefix="p", value=INTEGER):
    return record(**{f"{prefix}{n}": value for n in range(count)})


def array(items, **more):
    return {"type": "array", "items": items} | more


def nested(schema):
    """The value comes after a choice, so that no mask of its own is computed before the output starts."""
    return record(["first", "value"], first={"type": "boolean"}, value=schema)


def tagged(tag, count):
    return record(["kind"], kind={"const": tag}, **optional(count)["properties"])


def follow(grammar, tokens):
    """Computes the mask for each token, as the engine does, and checks that the output may then end."""
    matcher = grammar.start()
    for token in tokens:
        assert isinstance(mask := matcher.allowed(), bytes), mask
        matcher.advance([token])
    assert isinstance(mask := matcher.allowed(), bytes), mask
    assert END_TOKEN in allowed(matcher)


@pytest.fixture(scope="module")
def real_model(real_checkpoint):
    """The cost of a mask depends on the vocabulary, so these tests need all of it."""
    model = ChatModel(real_checkpoint)
    model.prompter.grammars.warm_up()
    return model


PASSWORD = r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,64}$"
DEMANDING = {
    "501 optional properties": (optional(501), {"p0": 1, "p500": 2}),
    "1,000 optional properties of any type": (optional(1000, value={}), {"p1": "a", "p2": [1], "p999": {}}),
    "optional properties in a list": (array(optional(700, value=STRING)), [{"p3": "a"}, {}, {"p699": ""}]),
    "at least one of 100": (optional(100) | {"minProperties": 1}, {"p7": 1, "p99": 1}),
    "at least two of 30": (optional(30) | {"minProperties": 2}, {"p0": 1, "p9": 1, "p29": 1}),
    "a password": (matching(PASSWORD), "correct Horse 9"),
    "a password with a symbol": (matching(PASSWORD.replace(".{8,64}", r"(?=.*[^\w\s]).{12,128}")), "correct Horse 9!"),
    "a long string with a pattern": (matching("^[^<>]*$", minLength=150, maxLength=100_000), "word " * 30),
    "nested counts": (matching(r"^([a-z0-9-]{1,63}\.){1,125}[a-z]{2,63}$", maxLength=253), "www.example.com"),
    "another script": (matching("^[一-龥]+$", maxLength=50), "漢字"),
    "a large enum": ({"enum": [f"{n * 7919:x}" for n in range(10_000)]}, f"{9999 * 7919:x}"),
    "a wide union with tags": ({"anyOf": [tagged(f"k{n}", 20) for n in range(100)]}, {"kind": "k99", "p19": 1}),
    "many items": (array(INTEGER, minItems=2, maxItems=1_000_000), [1] * 2500),
}


@pytest.mark.parametrize("name", DEMANDING)
def test_a_schema_that_demands_much_of_llguidance_is_enforced_to_the_end(real_model, name):
    schema, example = DEMANDING[name]
    prepared = real_model.prepare(Conversation(HELLO, schema=nested(schema)))
    text = json.dumps({"first": True, "value": example}, ensure_ascii=False)
    follow(prepared.sampling.grammar, real_model.vocabulary.encode(text, add_special=False))
    for parts in walks(real_model, prepared, 1):
        validate(text_of(parts, "text"), nested(schema))


@pytest.mark.parametrize("value", [{}, {"p3": 1}])
def test_too_few_properties_are_not_allowed(model, value):
    prepared = model.prepare(Conversation(HELLO, schema=optional(6) | {"minProperties": 2}))
    assert not allows(model, prepared, json.dumps(value))


AMBIGUOUS = "(.{1,30} ?){1,50}$"
TOO_DEMANDING = {
    "alternatives": ({"anyOf": [optional(50, f"p{n}_") for n in range(30)]}, "anyOf"),
    "alternatives that meet further in": ({"anyOf": [record("a", a=optional(500, p)) for p in "pqr"]}, "anyOf"),
    "alternatives with one tag": ({"anyOf": [tagged("same", 500 + n) for n in range(3)]}, "anyOf"),
    "optional parts": ({"allOf": [optional(900, "p"), optional(900, "q")]}, "allOf/0/properties"),
    "an ambiguous pattern": (matching("^" + AMBIGUOUS), "pattern"),
    "a pattern that is costly only later": (matching(r"^\d{100}" + AMBIGUOUS), "pattern"),
    "a pattern with countless states": (matching("[a-m].{20}[n-z].{20}$"), "pattern"),
    "a pattern in a union": ({"anyOf": [{"type": "null"}, matching("^" + AMBIGUOUS)]}, "anyOf/1/pattern"),
    "a pattern for names": ({"type": "object", "patternProperties": {"^" + AMBIGUOUS: INTEGER}}, "patternProperties"),
    "a long constant": ({"const": "word " * 3000}, "const"),
    "a repeated constant": (array({"const": "word " * 100}, minItems=3000), "minItems"),
    "a repeated pattern with one match": (array(matching("^x{900}$"), minItems=300), "minItems"),
    "a pattern with one long match": (matching("^x{1000000}$"), "pattern"),
    "a grammar that is too large": (optional(320) | {"minProperties": 1}, "minProperties"),
}


@pytest.mark.parametrize("name", TOO_DEMANDING)
def test_a_schema_that_would_fail_in_mid_stream_or_stall_is_refused_by_keyword_and_place(real_model, name):
    schema, path = TOO_DEMANDING[name]
    message = refusal(
        real_model, Conversation(HELLO, [Tool("fine", "", ABC), Tool("odd", "", nested(schema))], "required")
    )
    assert f"`{path.rpartition('/')[2]}` at #/properties/value/{path} " in message
    assert "'odd'" in message


def test_a_refusal_names_the_place_that_a_reference_leads_to(real_model):
    schema = nested({"$ref": "#/$defs/text"}) | {"$defs": {"text": matching("^" + AMBIGUOUS)}}
    assert "`pattern` at #/$defs/text/pattern " in refusal(real_model, Conversation(HELLO, schema=schema))


@pytest.mark.parametrize("items", [{"type": "number"}, STRING | {"format": "date"}, {"enum": [0, 1]}])
def test_many_required_items_are_accepted_if_each_is_a_choice(model, items):
    assert model.prepare(Conversation(HELLO, schema=array(items, minItems=5000))).sampling.grammar


def random_pattern(chance, depth=0):
    def atom():
        if depth < 2 and chance.random() < 0.3:
            return f"({'|'.join(random_pattern(chance, depth + 1) for _ in range(chance.randint(1, 2)))})"
        return chance.choice([".", r"\S", r"\w", r"\d", r"\s", r"\p{L}", "[a-m]", "[^,]", " ", "@", "foo"])

    counts = ["", "", "", "*", "+", "?", "{3}", "{1,8}", "{0,30}", "{2,64}", "{20}", "{1,255}"]
    return "".join(atom() + chance.choice(counts) for _ in range(chance.randint(1, 4)))


@pytest.mark.long
def test_a_random_pattern_is_refused_or_never_fails_in_mid_stream(real_model):
    chance, refused = random.Random(0), []
    for _ in range(150):
        ahead = "".join(f"(?=.*{part})" for part in chance.sample(["[a-z]", "[A-Z]", "@"], chance.choice([0, 0, 1, 3])))
        schema = matching(f"^{ahead}{random_pattern(chance)}$", **chance.choice([{}, {"maxLength": 255}]))
        try:
            matcher = real_model.prepare(Conversation(HELLO, schema=nested(schema))).sampling.grammar.start()
        except ApiError as error:
            refused.append(str(error))
            continue
        for _ in range(100):
            assert isinstance(mask := matcher.allowed(), bytes), (schema, mask)
            if (token := chance.choice(allowed(matcher))) == END_TOKEN:
                break
            matcher.advance([token])
    assert len(refused) < 100  # many of those contradict themselves
    assert [message for message in refused if not re.search("`.+` at #/properties/value", message)] == []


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
