"""Reads a JSON Schema of any draft into nodes. Keywords that demand nothing are passed over, whatever they hold."""

import graphlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tenure.gateway.chat.conversation import Json
from tenure.gateway.chat.schemas.patterns import Pattern
from tenure.gateway.chat.schemas.references import References
from tenure.gateway.chat.schemas.refusals import Budget, Pointer, Unenforceable
from tenure.gateway.chat.schemas.shapes import (
    ANYTHING,
    ARRAY,
    LONGEST,
    NOTHING,
    NUMBER,
    OBJECT,
    TYPES,
    Avoided,
    Contains,
    Interval,
    Items,
    Members,
    Node,
    Shape,
    scalar,
)

_TYPES = {name: frozenset({name}) for name in TYPES - {"fraction"}} | {"number": NUMBER, "any": TYPES}
_REFERENCES = "$ref", "$dynamicRef", "$recursiveRef"
_DEPENDENCIES = "dependencies", "dependentRequired", "dependentSchemas"
_SCHEMA, _NUMERIC = (dict, bool), (int, float)

# Every keyword that can demand something, with the Python types that its value may have.
_KEYWORDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("pattern", *_REFERENCES), (str,)),
    **dict.fromkeys(("enum", "allOf", "anyOf", "oneOf", "prefixItems"), (list,)),
    **dict.fromkeys(("properties", "patternProperties", *_DEPENDENCIES), (dict,)),
    **dict.fromkeys(("not", "if", "then", "else", "contains", "propertyNames"), _SCHEMA),
    **dict.fromkeys(("additionalItems", "additionalProperties", "unevaluatedItems", "unevaluatedProperties"), _SCHEMA),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), _NUMERIC),
    **{end + unit: _NUMERIC for end in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")},
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (*_NUMERIC, bool)),
    "type": (str, list),
    "items": (*_SCHEMA, list),
    "required": (list, bool),
    "uniqueItems": (bool,),
}


class Reader:
    """For one schema. Only what its root can reach is read, so an unused definition never causes a refusal."""

    def __init__(self, root: Json, budget: Budget) -> None:
        self._root, self._budget = root, budget
        self._references = References(root, budget)
        self._nodes: dict[int, Node] = {}
        self._schemas: list[tuple[Node, Json]] = []
        self._filled: list[Node] = []
        self._exclusive: list[tuple[tuple[Node, ...], Pointer]] = []  # the branches of each `oneOf`

    def read(self) -> Node:
        root = self._node(self._root, Pointer())
        for node, schema in self._schemas:  # the list grows as it is read
            self._fill(node, schema)
        schemas = dict(self._schemas)
        for node in self._innermost_first():
            for part in node.parts:
                self._budget.spend(node.shape.weight + part.shape.weight)
                node.shape &= part.shape
            node.shape &= self._unevaluated(node, schemas.get(node, {}))
        for branches, source in self._exclusive:
            self._exclude_each_other(branches, source)
        return root

    def _node(self, schema: object, pointer: Pointer) -> Node:
        if isinstance(schema, bool):
            return Node(pointer, ANYTHING if schema else NOTHING)
        if not isinstance(schema, dict):
            raise Unenforceable(pointer, "must be a schema, which is an object or a boolean.")
        if id(schema) not in self._nodes:
            self._budget.spend(30)
            given = {key: value for key, value in schema.items() if key in _KEYWORDS and value is not None}
            given |= {"const": schema["const"]} if "const" in schema else {}
            node = self._nodes[id(schema)] = Node(pointer, ANYTHING, list(given))
            self._schemas.append((node, given | {"format": schema.get("format"), "whole": schema}))
        return self._nodes[id(schema)]

    def _all_of(self, pointer: Pointer, *parts: Node, shape: Shape = ANYTHING) -> Node:
        node = Node(pointer, shape, parts=list(parts))
        self._filled.append(node)
        return node

    def _fill(self, node: Node, schema: Json) -> None:
        at = node.pointer
        for keyword, value in schema.items():
            if keyword in _KEYWORDS and type(value) not in _KEYWORDS[keyword]:
                raise Unenforceable(at / keyword, "has a value of the wrong type.")
        targets = (self._references.target(schema["whole"], at / key) for key in _REFERENCES if key in schema)
        node.parts = [*(self._node(*target) for target in targets), *self._listed(schema, at, "allOf")]
        self._filled.append(node)
        shape = Shape(
            **_scalar_fields(schema, at),
            **self._array_fields(schema, at),
            **self._object_fields(schema, at),
            unions=tuple(self._unions(schema, at)),
            avoided=tuple(self._avoided(schema, at)),
        )
        node.shape = shape if shape.stated else ANYTHING
        if "enum" in schema:
            node.shape &= self._one_of_values(schema["enum"], at / "enum")
        if "const" in schema:
            node.shape &= self._one_of_values([schema["const"]], at / "const")

    def _child(self, schema: Json, at: Pointer, keyword: str) -> Node | None:
        return self._node(schema[keyword], at / keyword) if keyword in schema else None

    def _listed(self, schema: Json, at: Pointer, keyword: str) -> tuple[Node, ...]:
        return tuple(self._node(part, at / keyword / index) for index, part in enumerate(schema.get(keyword, ())))

    def _array_fields(self, schema: Json, at: Pointer) -> Json:
        keywords = ("items", "additionalItems") if isinstance(schema.get("items"), list) else ("prefixItems", "items")
        items = Items(self._listed(schema, at, keywords[0]), self._child(schema, at, keywords[1]))
        contained = self._child(schema, at, "contains")
        return {
            "item_count": _span(schema, at, "Items"),
            "items": (items,) if any(items) else (),
            "contains": (Contains(contained, _span({"minContains": 1} | schema, at, "Contains")),) if contained else (),
            "unique": (at / "uniqueItems",) if schema.get("uniqueItems") else (),
        }

    def _object_fields(self, schema: Json, at: Pointer) -> Json:
        properties, patterned, required = schema.get("properties", {}), at / "patternProperties", schema.get("required")
        members = Members(
            {name: self._node(part, at / "properties" / name) for name, part in properties.items()},
            {
                Pattern(text, patterned): self._node(part, patterned / text)
                for text, part in schema.get("patternProperties", {}).items()
            },
            self._child(schema, at, "additionalProperties"),
            closes="properties" in schema or bool(schema.get("patternProperties")),
        )
        # In draft 3, a property says for itself whether it is required.
        flagged = [name for name, part in properties.items() if isinstance(part, dict) and part.get("required") is True]
        return {
            "member_count": _span(schema, at, "Properties"),
            "members": (members,) if members.closes or members.rest else (),
            "required": _names([*(required if isinstance(required, list) else ()), *flagged], at / "required"),
            "names": tuple(filter(None, [self._child(schema, at, "propertyNames")])),
        }

    def _unions(self, schema: Json, at: Pointer) -> Iterator[tuple[Node, ...]]:
        if "anyOf" in schema:
            yield self._listed(schema, at, "anyOf")
        if "oneOf" in schema:
            branches = tuple(self._all_of(branch.pointer, branch) for branch in self._listed(schema, at, "oneOf"))
            self._exclusive.append((branches, at / "oneOf"))
            yield branches
        if schema.keys() & {"then", "else"} and (condition := self._child(schema, at, "if")):
            then, otherwise = (self._node(schema.get(key, True), at / key) for key in ("then", "else"))
            unmet = Shape(avoided=(Avoided(condition, at / "if"),))
            yield self._all_of(at, condition, then), self._all_of(at, otherwise, shape=unmet)

    def _avoided(self, schema: Json, at: Pointer) -> Iterator[Avoided]:
        if negated := self._child(schema, at, "not"):
            yield Avoided(negated, at / "not")
        for keyword in _DEPENDENCIES:
            for name, needs in schema.get(keyword, {}).items():
                source, needs = at / keyword, [needs] if isinstance(needs, str) else needs
                if isinstance(needs, list):
                    needed = Node(source / name, Shape(required=_names(needs, source)))
                else:
                    needed = self._node(needs, source / name)
                # What a dependency forbids is an object that has the property and lacks what it needs.
                broken = Shape(types=OBJECT, required=(name,), avoided=(Avoided(needed, source),))
                yield Avoided(Node(source, broken), source)

    def _one_of_values(self, values: list[Any], at: Pointer) -> Shape:
        self._budget.spend(5 + len(values))
        scalars = dict.fromkeys(scalar(value) for value in values if not isinstance(value, list | dict))
        options = [Shape(types=frozenset(value.type for value in scalars), values=scalars)] if scalars else []
        for value in values:
            if isinstance(value, list):
                items = Items(tuple(Node(at, self._one_of_values([item], at)) for item in value))
                options.append(Shape(types=ARRAY, items=(items,), item_count=Interval(len(value), len(value))))
            elif isinstance(value, dict):
                named = {name: Node(at, self._one_of_values([item], at)) for name, item in value.items()}
                options.append(
                    Shape(types=OBJECT, members=(Members(named, {}, Node(at, NOTHING)),), required=(*value,))
                )
        return options[0] if len(options) == 1 else Shape(unions=(tuple(Node(at, option) for option in options),))

    def _innermost_first(self) -> list[Node]:
        """Puts each node after all those that apply to the same value."""
        sorter = graphlib.TopologicalSorter[Node]()
        for node in self._filled:
            branches = (branch for union in node.shape.unions for branch in union)
            sorter.add(node, *node.parts, *branches, *(avoided.node for avoided in node.shape.avoided))
        try:
            return list(sorter.static_order())
        except graphlib.CycleError as error:
            culprit = next(node for node in error.args[1] if set(node.keywords) & set(_REFERENCES))
            raise Unenforceable(culprit.pointer / "$ref", "leads back to itself without describing a value.") from None

    def _unevaluated(self, node: Node, schema: Json) -> Shape:
        """The `unevaluated` keywords are `additionalProperties` and `items`, over a schema and all of its parts."""
        shape, result = node.shape, ANYTHING
        for keyword in ("unevaluatedProperties", "unevaluatedItems"):
            if schema.get(keyword, True) in (True, {}):
                continue
            of_items = keyword == "unevaluatedItems"
            if any(part.rest for part in (shape.items if of_items else shape.members)):
                continue
            if schema[keyword] is not False or shape.unions or shape.avoided or (of_items and shape.contains):
                raise Unenforceable(node.pointer / keyword, "is enforced only as `false`, and not beside a condition.")
            free, nothing = Node(node.pointer, ANYTHING), Node(node.pointer / keyword, NOTHING)
            if of_items:
                count = max((len(items.prefix) for items in shape.items), default=0)
                result &= Shape(items=(Items((free,) * count, nothing),))
            else:
                named = {name: free for members in shape.members for name in members.named}
                patterned = {pattern: free for members in shape.members for pattern in members.patterned}
                self._budget.spend(len(named))
                result &= Shape(members=(Members(named, patterned, nothing),))
        return result

    def _exclude_each_other(self, branches: tuple[Node, ...], source: Pointer) -> None:
        """Makes each branch of a `oneOf` avoid the others, unless a tag already keeps them all apart."""
        tags = [_tags(branch.shape) for branch in branches]
        self._budget.spend(sum(1 + len(branch.shape.listed) for branch in branches))
        for name in tags[0] if tags else ():
            if all(name in tag for tag in tags):
                values = [value for tag in tags for value in tag[name]]
                self._budget.spend(len(values) // 8)
                if len(set(values)) == len(values):
                    return
        self._budget.spend(len(branches) ** 2)
        others = [Avoided(replace(branch), source) for branch in branches]
        for index, branch in enumerate(branches):
            branch.shape &= Shape(avoided=(*others[:index], *others[index + 1 :]))


def _tags(shape: Shape) -> dict[str | None, Any]:
    """The values that each required property is limited to, or under None those of the value itself."""
    if shape.types != OBJECT:
        return {} if shape.values is None else {None: shape.values}
    limited = {name: n.shape.values for part in shape.members for name, n in part.named.items() if n.shape.values}
    return {name: limited[name] for name in shape.required if name in limited}


def _scalar_fields(schema: Json, at: Pointer) -> Json:
    types = schema.get("type", "any")
    types = types if isinstance(types, list) else [types]
    if not all(isinstance(name, str) and name in _TYPES for name in types):
        raise Unenforceable(at / "type", "names something that is not one of JSON Schema's types.")
    if schema.get("multipleOf", 1) <= 0:
        raise Unenforceable(at / "multipleOf", "must be above 0.")
    return {
        "types": frozenset().union(*(_TYPES[name] for name in types)),
        "bounds": Interval(_bound(schema, "minimum", max, math.inf), _bound(schema, "maximum", min, -math.inf)),
        "multiples": (schema["multipleOf"],) if "multipleOf" in schema else (),
        "length": _span(schema, at, "Length"),
        "patterns": (Pattern(schema["pattern"], at / "pattern"),) if schema.get("pattern") else (),
        "formats": (schema["format"],) if isinstance(schema["format"], str) else (),
    }


def _bound(schema: Json, keyword: str, stricter: Any, inwards: float) -> Any:
    """An exclusive bound becomes the next number that a float can hold. In draft 4 it is a flag on the other bound."""
    bound, exclusive = schema.get(keyword, -inwards), schema.get(f"exclusive{keyword.title()}", False)
    if exclusive is False:
        return bound
    limit = bound if exclusive is True else exclusive
    return stricter(bound, math.nextafter(max(-1e308, min(limit, 1e308)), inwards) if limit != -inwards else limit)


def _span(schema: Json, at: Pointer, unit: str) -> Interval:
    for keyword in ("min" + unit, "max" + unit):
        if schema.get(keyword, 0) < 0 or schema.get(keyword, 0) % 1:
            raise Unenforceable(at / keyword, "must be a whole number that is not negative.")
    if schema.get("min" + unit, 0) >= LONGEST:
        raise Unenforceable(at / f"min{unit}", "asks for more than any response can hold.")
    return Interval(int(schema.get("min" + unit, 0)), int(schema["max" + unit]) if "max" + unit in schema else math.inf)


def _names(names: list[Any], at: Pointer) -> tuple[str, ...]:
    if not all(isinstance(name, str) for name in names):
        raise Unenforceable(at, "must list the names of properties.")
    return tuple(dict.fromkeys(names))
