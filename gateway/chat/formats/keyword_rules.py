"""The grammar of arguments that are written as keywords and literals. Every schema here has been narrowed."""

from typing import Any

from tenure.gateway.chat.conversation import Schema
from tenure.gateway.chat.formats.description import Keywords, dumps
from tenure.gateway.chat.formats.value_types import (
    definitions_of,
    is_free_text,
    is_plain_object,
    properties_of,
    type_of,
)
from tenure.gateway.chat.lark import Lark

_PLAIN_ARRAY = {"type", "prefixItems", "items", "minItems", "maxItems"}
_PYTHON_CHARACTER = r"(?:[^\x27\\\x00-\x1f]|\\[\x27\x22\\nrt])"
_MOST_DEPTH = 16  # of containers and references, which may be circular
_MOST_VALUES = 2000  # a definition is written out again wherever it is used


class KeywordRules:
    """For one tool. A value that only JSON's grammar can hold to its schema is written as JSON."""

    def __init__(self, lark: Lark, keywords: Keywords, parameters: Schema) -> None:
        self._lark, self._keywords, self._parameters = lark, keywords, parameters
        self._values_left = _MOST_VALUES

    def arguments(self) -> str:
        lark, keywords = self._lark, self._keywords
        if self._has_bare_keys(self._parameters):
            members = self._members(self._parameters, depth=0)
            return f"{lark.text(keywords.opening)} {members} {lark.text(keywords.closing)}"
        whole = lark.json(self._parameters)
        return f"{lark.text(keywords.unpacking)} {whole} {lark.text(keywords.closing)}" if keywords.unpacking else whole

    def _has_bare_keys(self, schema: Schema) -> bool:
        return is_plain_object(schema, self._parameters) and not any(":" in key for key in properties_of(schema))

    def _members(self, schema: Schema, depth: int) -> str:
        """Built from the last member backwards: `first` is for when none has been written yet, `later` for the rest."""
        lark, keywords, properties = self._lark, self._keywords, properties_of(schema)
        first = later = ""
        for key in reversed(keywords.ordered(properties)):
            value = self._value(properties[key], depth + 1)
            member = lark.rule(f"{lark.text(keywords.key(key, is_nested=depth > 0))} {value}")
            separated = f"{lark.text(keywords.comma)} {member}"
            if key in schema.get("required", []):
                first, later = lark.rule(f"{member} {later}"), lark.rule(f"{separated} {later}")
            else:
                first = lark.rule(f"{member} {later} | {first}" if first else f"({member} {later})?")
                later = lark.rule(f"({separated})? {later}")
        return first

    def _value(self, schema: Any, depth: int) -> str:
        schema = schema if isinstance(schema, dict) else {}
        self._values_left -= 1
        own = self._in_own_notation(schema, depth) if depth <= _MOST_DEPTH and self._values_left >= 0 else None
        return own or self._lark.json(schema | definitions_of(self._parameters))

    def _in_own_notation(self, schema: Schema, depth: int) -> str | None:
        lark, keywords, kind = self._lark, self._keywords, schema.get("type")
        if schema.keys() == {"$ref"}:
            target = self._parameters.get("$defs", {}).get(schema["$ref"].removeprefix("#/$defs/"))
            return self._value(target, depth + 1) if isinstance(target, dict) else None
        if schema.keys() == {"anyOf"} and _begin_differently(schema["anyOf"]):
            return f"({' | '.join(self._value(branch, depth + 1) for branch in schema['anyOf'])})"
        if schema.keys() == {"enum"} and _kinds(schema) <= {"boolean", "null"}:
            return f"({' | '.join(lark.text(keywords.literal(value)) for value in schema['enum'])})"
        if keywords.quote and is_free_text(schema, keywords.quote):
            quote = lark.tag(keywords.quote)
            if "enum" in schema:
                return f"{quote} ({' | '.join(map(lark.text, schema['enum']))}) {quote}"
            return f"{quote} {lark.until(keywords.quote, schema.get('minLength', 0), schema.get('maxLength'))}"
        if not keywords.quote and is_free_text(schema, "'"):
            return f"({lark.json(schema)} | {_in_single_quotes(lark, schema)})"
        if kind == "array" and schema.keys() <= _PLAIN_ARRAY and not schema.get("prefixItems"):
            return self._array(schema, depth) if schema.get("items") and schema.get("maxItems") != 0 else None
        if kind == "object" and properties_of(schema) and self._has_bare_keys(schema):
            return f'"{{" {self._members(schema, depth)} "}}"'
        return None

    def _array(self, schema: Schema, depth: int) -> str:
        lark, least, most = self._lark, schema.get("minItems", 0), schema.get("maxItems")
        item = lark.rule(self._value(schema["items"], depth + 1))
        further = f"({lark.text(self._keywords.comma)} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        return f'"[" ({item} {"" if most == 1 else further}){"" if least else "?"} "]"'


def _in_single_quotes(lark: Lark, schema: Schema) -> str:
    if "enum" in schema:
        return " | ".join(lark.text(f"'{dumps(text)[1:-1]}'") for text in schema["enum"])
    return lark.regex(f"'{_PYTHON_CHARACTER}{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}'")


def _begin_differently(branches: list[Any]) -> bool:
    """Whether a value's first character chooses its branch. Otherwise llguidance's lexer could take the wrong one."""
    kinds = [_kinds(branch) if isinstance(branch, dict) else set() for branch in branches]
    return all(kinds) and sum(map(len, kinds)) == len(set().union(*kinds))


def _kinds(schema: Schema) -> set[str]:
    kinds = [schema["type"]] if isinstance(schema.get("type"), str) else map(type_of, schema.get("enum", []))
    return {"number" if kind == "integer" else kind for kind in kinds}
