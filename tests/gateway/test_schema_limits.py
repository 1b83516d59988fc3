"""A schema that demands much of llguidance is either enforced to the end, or refused before any output."""

import json
import random
import re

import pytest

from tenure.gateway.chat.conversation import Conversation, Tool
from tenure.gateway.errors import ApiError
from tenure.gateway.protocols.parts import text_of
from tests.support.chat import TEMPLATES, ChatModel
from tests.support.schemas import ABC, HELLO, INTEGER, STRING, matching, optional, record, refusal
from tests.support.servers import END_TOKEN
from tests.support.walks import allowed, validate, walks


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
def test_many_required_items_are_accepted_if_each_is_a_choice(chat_model, items):
    model = chat_model(TEMPLATES["hermes"])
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
