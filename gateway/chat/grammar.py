"""Grammars for structured output and forced tool calls, enforced by llguidance.

Each is compiled for its own request, away from the event loop and the model thread. There is no
cache of them, so none can show one tenant what another has asked for (G6).
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from tenure.gateway.errors import ApiError
from tenure.gateway.text.vocabulary import Vocabulary

MAX_SCHEMA_BYTES = 256_000

# Left free to add whitespace, a small model can add it until the window is full.
_SPACING = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_OPEN_ENDED = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}

Schema = dict[str, Any]


class Matcher:
    """A compiled grammar, and also a place in it."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def start(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy())

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))

    def allowed(self) -> bytes | None:
        mask = self._matcher.compute_bitmask()
        return None if self._matcher.is_error() else mask


class Grammars:
    def __init__(self, vocabulary: Vocabulary, end_tokens: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = sorted(end_tokens)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._vocabulary.definition, len(self._vocabulary), self._end_tokens or None)

    def compile(self, answer: Schema | None, calls: Mapping[str, Schema], arguments_key: str) -> Matcher:
        """Output that is a JSON value of the schema `answer`, or a call of one of the functions in `calls`."""
        rules = [_json(answer)] if answer is not None else []
        for name, parameters in calls.items():
            opening = f'{{"name": {json.dumps(name)}, "{arguments_key}": '
            rules.append(f'{json.dumps(opening)} {_json({"type": "object"} | parameters)} "}}"')
        source = "start: " + " | ".join(rules)
        if len(source) > MAX_SCHEMA_BYTES:
            raise ApiError(
                400, "schema_too_large", f"The schemas are larger than the limit of {MAX_SCHEMA_BYTES} bytes."
            )

        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(source), log_level=0)
        if Matcher(matcher).allowed() is None:  # the first mask is the slow one, and the copies keep its work
            problem = matcher.get_error().strip().partition("\n")[0][:500]
            raise ApiError(400, "unsupported_schema", f"The schema cannot be enforced: {problem}")
        return Matcher(matcher)


def _json(schema: Schema) -> str:
    combined = '"allOf"' in json.dumps(schema)  # its parts may each list some of the properties
    return f"%json {json.dumps((schema if combined else _closed(schema)) | _SPACING)}"


def _closed(schema: Any) -> Any:
    """Allows only the properties that are listed. That is still valid, and a model cannot invent more for ever."""
    if not isinstance(schema, dict):
        return schema
    closed, listed = dict(schema), schema.get("properties")
    for keyword in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(keyword), dict):
            closed[keyword] = {name: _closed(part) for name, part in schema[keyword].items()}
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    if listed is None and isinstance(schema.get("anyOf"), list):
        closed["anyOf"] = list(map(_closed, schema["anyOf"]))

    required = schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required):
        return closed if schema.keys() & _OPEN_ENDED else closed | {"additionalProperties": False}
    return closed
