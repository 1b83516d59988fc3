"""What a tool's schema says of the type of one argument. Where a string has no quotes, only that tells "7" from 7."""

import json
import re
from typing import Any

from tenure.gateway.chat.conversation import Schema

_FREE_TEXT = {"type", "minLength", "maxLength", "enum"}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs"}
_MOST_REPEATED_BYTES = 256_000  # each property's grammar has its own copy of the definitions
_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_MOST_DEPTH = 8  # of references and unions, which may be circular
_MOST_BRANCHES = 200


def properties_of(parameters: Schema) -> Schema:
    properties = parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "string")


def types_of(parameters: Schema, key: str) -> set[str]:
    """The types that the argument's schema names, itself or through its unions and references."""
    types, level = set[str](), [properties_of(parameters).get(key)]
    for _ in range(_MOST_DEPTH):
        nodes, level = [node for node in level[:_MOST_BRANCHES] if isinstance(node, dict)], []
        for node in nodes:
            types.update(_PYTHON_TYPES.get(name, name) for name in map(str, _listed(node.get("type"))))
            types.update(map(type_of, _listed(node.get("enum", node.get("const")))))
            level += [branch for union in ("anyOf", "oneOf", "allOf") for branch in _listed(node.get(union))]
            *_, section, name = ["", "", *str(node.get("$ref", "")).split("/")]
            level += [parameters[section].get(name)] if isinstance(parameters.get(section), dict) else []
    return types | {"integer"} if "number" in types else types


def is_free_text(schema: object, closing: str) -> bool:
    """Whether a narrowed schema can be enforced on a value without quotes, which ends at the first `closing`."""
    if not (isinstance(schema, dict) and schema.get("type") == "string" and schema.keys() <= _FREE_TEXT):
        return False
    listed = schema.get("enum")
    return listed is None or (len(schema) == 2 and all(isinstance(x, str) and closing not in x for x in listed))


def is_plain_object(schema: Schema, parameters: Schema) -> bool:
    """Whether a narrowed schema among a tool's parameters lists independent properties."""
    properties = properties_of(schema)
    is_small = len(properties) * len(json.dumps(definitions_of(parameters))) <= _MOST_REPEATED_BYTES
    has_plain_keys = all(re.fullmatch(r"[\w$@.:/-]+", key) for key in properties)
    return schema.keys() <= _PLAIN_OBJECT and is_small and has_plain_keys and False not in properties.values()


def definitions_of(parameters: Schema) -> Schema:
    return {"$defs": parameters["$defs"]} if "$defs" in parameters else {}


def _listed(value: object) -> list[Any]:
    return value[:_MOST_BRANCHES] if isinstance(value, list) else [] if value is None else [value]
