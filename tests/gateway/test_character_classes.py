"""Regex engines disagree about `\\d`, `\\w`, `\\s` and `.`, and output must match whichever of them checks it."""

import json
import re
import string

import pytest
import regex

from tenure.gateway.chat.conversation import Conversation, Language
from tests.support.chat import TEMPLATES
from tests.support.schemas import HELLO, INTEGER, STRING, matching, record, refusal
from tests.support.walks import allows

ORDINARY = string.ascii_letters[::9] + string.digits[::3] + "_-./] \t\n"
# Letters, a mark, digits (the last is newer than Python's tables), a number, an emoji, spaces and the ends of lines.
DISPUTED = "é日\u212a\u0301٣\U00010d47²😀\xa0\u3000\ufeff\x1c\v\r\x85\u2028"
CLASSES = [
    r"\d",
    r"\w",
    r"\s",
    r"\D",
    r"\W",
    r"\S",
    r".",
    r"[\d_]",
    r"[\w.-]",
    r"[^\d]",
    r"[^\w\s]",
    r"[^\W\d]",
    r"[^\S\n]",
    r"[\W\d]",
    r"[^a\s]",
    r"[\s\S]",
    r"[\w\W]",
]
SOURCES = {
    "regex": lambda text: {"language": Language("regex", [f"^x{text}x$"])},
    "Lark": lambda text: {"language": Language("grammar", [f'start: "x" ONE "x"  // [\nONE: /{text}/'])},
    "pattern": lambda text: {"schema": matching(f"^x{text}x$")},
    "pattern with flags": lambda text: {"schema": matching(f"(?U)^x{text}x$")},
}


@pytest.fixture
def model(chat_model):
    return chat_model(TEMPLATES["hermes"])


def allowed_characters(model, **demand):
    prepared = model.prepare(Conversation(HELLO, **demand))
    spelled = (lambda text: json.dumps(text, ensure_ascii=False)) if "schema" in demand else str
    return {one for one in ORDINARY + DISPUTED if allows(model, prepared, spelled(f"x{one}x"))}


def matched_everywhere(text):
    """The ASCII reading is that of Go and Java, and the `regex` package has the newest tables of Unicode."""
    engines = re.compile(text), re.compile(text, re.ASCII), regex.compile(text)
    return {one for one in ORDINARY + DISPUTED if all(engine.fullmatch(one) for engine in engines)}


@pytest.mark.parametrize("source", SOURCES)
def test_a_class_allows_its_ordinary_characters_and_none_that_an_engine_would_reject(model, source):
    for text in CLASSES:
        allowed, agreed = allowed_characters(model, **SOURCES[source](text)), matched_everywhere(text)
        assert agreed.intersection(ORDINARY) <= allowed <= agreed, text


@pytest.mark.parametrize(
    ("text", "kept", "dropped"),
    [
        (".", "é😀", "\r\x85\u2028"),  # JavaScript or Java ends a line at these
        (r"\s", " ", "\v"),  # Go has no vertical tab
        (r"\S", "é日😀", "\ufeff"),  # this is a space in JavaScript
        (r"\D", "é日😀", "\U00010d47"),
        (r"[\w\W]", DISPUTED, ""),
        ("(?s:.)", DISPUTED + "\n", ""),
        ("(?s)(.)", DISPUTED + "\n", ""),
        ("(?s)(?-s:.)", "é", "\r\n"),
        ("((?s)).", "é", "\r\n"),
        ("[.]", ".", "a"),
        (r"[]\d]", "]3", "٣"),
        (r"\\?\.", ".", "a"),
        (r"(?i)\w", "a", "\u212a"),
        (r"(?i)[^a\s]", "jé", "a\xa0"),
        (r"[[:alpha:]\d]", "a3", "٣"),
        (r"[^[^\d]]", "3", "٣"),
        (r"[\p{N}--\d]", "²", "3٣"),
        (r"[\p{L}\d]", "é日3", "٣"),
    ],
)
def test_flags_and_nested_classes_keep_their_meaning(model, text, kept, dropped):
    assert allowed_characters(model, **SOURCES["regex"](text)).intersection(kept + dropped) == set(kept)


def test_a_grammars_strings_and_negations_keep_their_meaning_and_its_dot_takes_a_carriage_return(model):
    for grammar, text, is_allowed in [
        (r'start: "/\\d/" /.+/', "/\\d/a\r", True),
        ("start: DIGIT ~ 2\nDIGIT: /\\d/", "1٣", False),
        ("start: OTHER\nOTHER: /./ & ~/\\d/", "٣", False),
    ]:
        prepared = model.prepare(Conversation(HELLO, language=Language("grammar", [grammar])))
        assert allows(model, prepared, text) == is_allowed, grammar


WORDS = {"type": "object", "patternProperties": {r"^\w+$": INTEGER}}
ANY_ONE = {"type": ["integer", "string"]}


@pytest.mark.parametrize(
    ("schema", "valid", "disputed"),
    [
        ({"enum": ["é", "-"], "not": {"pattern": r"\w"}}, "-", ["é"]),
        ({"enum": ["é", "e"], "pattern": r"\w"}, "e", ["é"]),
        ({"oneOf": [{"enum": ["٣", "a"]}, matching(r"^\d$")]}, "a", ["٣"]),
        ({"enum": ["٣", "a"], "if": {"pattern": r"\d"}, "then": False}, "a", ["٣"]),
        (WORDS | record(é=ANY_ONE), {"é": 1}, [{"é": "a"}]),
        (WORDS | {"additionalProperties": STRING}, {"e": 1, "-": "a"}, [{"é": "a"}, {"é": 1}]),
        (WORDS | {"patternProperties": {r"^\d$": INTEGER, "^[^0-9]$": STRING}}, {"3": 1, "a": "a"}, [{"٣": "a"}]),
        (record("é", é=STRING, e=STRING) | {"not": WORDS}, {"é": "a", "e": "a"}, [{"é": "a"}]),
        (WORDS | {"patternProperties": {rf"^p{n}_\d+$": INTEGER for n in range(20)}}, {"p19_1": 1}, [{"p1_٣": 1}]),
    ],
)
def test_a_value_that_validators_disagree_on_is_not_allowed(model, schema, valid, disputed):
    prepared = model.prepare(Conversation(HELLO, schema=schema))
    values = [valid, *disputed]
    assert [value for value in values if allows(model, prepared, json.dumps(value, ensure_ascii=False))] == [valid]


def test_a_schema_whose_only_value_is_disputed_is_refused(model):
    assert "#" in refusal(model, Conversation(HELLO, schema={"enum": ["é"], "not": {"pattern": r"\w"}}))
