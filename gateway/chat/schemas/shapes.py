"""What a schema demands of a value, in a form that can be intersected and that is the same for every draft."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tenure.gateway.chat.schemas.patterns import Pattern, Patterns
from tenure.gateway.chat.schemas.refusals import Pointer

# No value has two of these types. JSON Schema's `number` is an integer or a fraction.
TYPES = frozenset({"object", "array", "string", "integer", "fraction", "boolean", "null"})
OBJECT, ARRAY, STRING = frozenset({"object"}), frozenset({"array"}), frozenset({"string"})
NUMBER = frozenset({"integer", "fraction"})
LONGEST = 2**31  # no context window holds this many characters or items, so a higher maximum says nothing


class Scalar(NamedTuple):
    type: str  # it tells `true` from 1, which Python does not
    value: Any


def scalar(value: object) -> Scalar:
    if isinstance(value, float):
        return Scalar("integer", int(value)) if value.is_integer() else Scalar("fraction", value)
    return Scalar({str: "string", int: "integer", bool: "boolean"}.get(type(value), "null"), value)


class Interval(NamedTuple):
    """Both ends are included."""

    low: float = 0
    high: float = math.inf

    def __and__(self, other: "Interval") -> "Interval":
        return Interval(max(self.low, other.low), min(self.high, other.high))

    def has(self, number: float) -> bool:
        return self.low <= number <= self.high


ANY_COUNT, ANY_NUMBER = Interval(), Interval(-math.inf)


@dataclass(eq=False)
class Node:
    """One schema within the client's. Its shape is set after it is made, since schemas can refer to each other."""

    pointer: Pointer
    shape: "Shape"
    keywords: Iterable[str] = ()  # for messages
    parts: list["Node"] = field(default_factory=list)  # a value of this node matches all of these too


class Items(NamedTuple):
    prefix: tuple[Node, ...]
    rest: Node | None = None


class Contains(NamedTuple):
    node: Node
    times: Interval


@dataclass(frozen=True, eq=False)
class Members:
    """One schema's `properties`, `patternProperties` and `additionalProperties`."""

    named: Mapping[str, Node]
    patterned: Mapping[Pattern, Node] = field(default_factory=dict)
    rest: Node | None = None
    closes: bool = False  # the client listed properties, so the output has no others unless `rest` allows them

    def of(self, name: str, patterns: Patterns, *, certain: bool) -> list[Node]:
        """The nodes that any validator applies to the property, or if `certain`, those that every validator does."""
        applies = patterns.matches if certain else patterns.may_match
        nodes = [node for pattern, node in self.patterned.items() if applies(pattern, name)]
        if name in self.named:
            return [self.named[name], *nodes]
        return [*nodes, self.rest] if self.rest and all(applies(~p, name) for p in self.patterned) else nodes


class Avoided(NamedTuple):
    node: Node
    source: Pointer  # the keyword that forbids a value to match it


@dataclass(frozen=True, eq=False)
class Shape:
    """A value must meet every field. As in JSON Schema, a field about one type says nothing about the others."""

    types: frozenset[str] = TYPES
    values: Mapping[Scalar, None] | None = None  # an ordered set
    excluded: frozenset[Scalar] = frozenset()
    bounds: Interval = ANY_NUMBER
    length: Interval = ANY_COUNT
    item_count: Interval = ANY_COUNT
    member_count: Interval = ANY_COUNT
    multiples: tuple[float, ...] = ()
    patterns: tuple[Pattern, ...] = ()
    formats: tuple[str, ...] = ()
    items: tuple[Items, ...] = ()
    contains: tuple[Contains, ...] = ()
    unique: tuple[Pointer, ...] = ()
    members: tuple[Members, ...] = ()
    required: tuple[str, ...] = ()
    names: tuple[Node, ...] = ()
    unions: tuple[tuple[Node, ...], ...] = ()  # the value matches a node of each
    avoided: tuple[Avoided, ...] = ()
    gaps: tuple[Pointer, ...] = ()  # negations that the value must also meet, and that no field can express

    def __and__(self, other: "Shape") -> "Shape":
        if self is ANYTHING or other is ANYTHING or self is other:
            return other if self is ANYTHING else self
        both = {name: getattr(self, name) for name in _FIELDS}
        for name in other.stated:
            mine, theirs = both[name], getattr(other, name)
            if name == "values":
                both[name] = theirs if mine is None else {value: None for value in mine if value in theirs}
            elif name == "excluded":
                both[name] = mine | theirs
            elif type(mine) is tuple:
                both[name] = tuple(dict.fromkeys(mine + theirs)) if mine else theirs
            else:
                both[name] = mine & theirs
        return Shape(**both)

    @functools.cached_property
    def stated(self) -> list[str]:
        """The fields that demand something."""
        return [name for name, default in _FIELDS.items() if getattr(self, name) != default]

    @functools.cached_property
    def listed(self) -> Mapping[str, None]:
        """The names of the properties that it mentions, in order."""
        return dict.fromkeys([*(name for members in self.members for name in members.named), *self.required])

    @property
    def weight(self) -> int:
        """Roughly the steps that it takes to intersect it with another."""
        parts = self.values or (), self.excluded, self.required, self.members, self.unions, self.avoided, self.patterns
        return 4 + (sum(map(len, parts)) + len(self.items) + len(self.multiples) + len(self.contains)) // 8

    def member(self, name: str, patterns: Patterns, *, certain: bool = False) -> list[Node]:
        return [node for members in self.members for node in members.of(name, patterns, certain=certain)]

    def item(self, index: int) -> Iterator[Node]:
        return filter(None, (prefix[index] if index < len(prefix) else rest for prefix, rest in self.items))


ANYTHING, NOTHING = Shape(), Shape(types=frozenset())
_FIELDS = dict(vars(ANYTHING))
