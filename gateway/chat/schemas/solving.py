"""Multiplies out unions and negations, which leaves a list of cases: shapes that have neither."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction

from tenure.gateway.chat.schemas.patterns import Patterns
from tenure.gateway.chat.schemas.refusals import Budget, Pointer, TooComplex
from tenure.gateway.chat.schemas.shapes import (
    ANYTHING,
    ARRAY,
    NOTHING,
    NUMBER,
    OBJECT,
    STRING,
    Avoided,
    Interval,
    Items,
    Members,
    Node,
    Scalar,
    Shape,
)

_MAX_WAYS = 64  # of avoiding what a value must not match. Leaving out the others only narrows the schema.
_MAX_NESTING = 100  # of unions and negations, which are solved by recursion
_LOOK_DEPTH = 3  # how far into a value to look for a contradiction
_FINITE = Scalar("null", None), Scalar("boolean", True), Scalar("boolean", False)

Key = frozenset[Shape]


def key_of(nodes: Iterable[Node]) -> Key:
    return frozenset(node.shape for node in nodes) - {ANYTHING}


class Solver:
    """For one request."""

    def __init__(self, patterns: Patterns, budget: Budget) -> None:
        self._patterns, self._budget = patterns, budget
        self._cases: dict[Key, list[Shape]] = {}
        self._negations: dict[Shape, Node] = {}
        self._solving: list[Key] = []

    def cases(self, nodes: Sequence[Node]) -> list[Shape]:
        """A value that fits any of the cases matches all of the nodes."""
        if (key := key_of(nodes)) not in self._cases:
            self._solving.append(key)
            shape = self._intersection(node.shape for node in nodes)
            is_absurd = any(avoided.node.shape in key for avoided in shape.avoided)
            self._cases[key] = [] if is_absurd else list(self._refined(ANYTHING, shape, 0))
            self._solving.pop()
        return self._cases[key]

    def negation(self, node: Node, source: Pointer) -> Node:
        """There is only one for each node, or the cases of a recursive schema would never repeat."""
        if node.shape not in self._negations:
            self._negations[node.shape] = Node(node.pointer, Shape(avoided=(Avoided(node, source),)))
        return self._negations[node.shape]

    def values(self, shape: Shape) -> list[Scalar]:
        """Those of its listed values that meet the rest of it, or if it lists none, those of null, true and false."""
        candidates = _FINITE if shape.values is None else shape.values
        self._budget.spend(len(candidates) * (1 + len(shape.multiples)) // 2)
        return [value for value in candidates if self.allows(shape, value)]

    def allows(self, shape: Shape, scalar: Scalar, *, certain: bool = True) -> bool:
        """Unless `certain` is set, it is enough that some validator would find a pattern's match."""
        kind, value = scalar
        if kind not in shape.types or scalar in shape.excluded or not (shape.values is None or scalar in shape.values):
            return False
        if kind == "string":
            matches = self._patterns.matches if certain else self._patterns.may_match
            return shape.length.has(len(value)) and all(matches(pattern, value) for pattern in shape.patterns)
        if kind in NUMBER:
            return shape.bounds.has(value) and not any(Fraction(str(value)) % Fraction(str(m)) for m in shape.multiples)
        return True

    def contradiction(self, nodes: Sequence[Node]) -> Sequence[Node]:
        """Given nodes that have no cases, finds the innermost required property that is the reason."""
        for _ in range(_LOOK_DEPTH):
            shape = self._intersection(node.shape for node in nodes)
            members = (shape.member(name, self._patterns) for name in shape.required if "object" in shape.types)
            nodes = next((member for member in members if not self.cases(member)), nodes)
        return nodes

    def _intersection(self, shapes: Iterable[Shape]) -> Shape:
        result = ANYTHING
        for shape in shapes:
            self._budget.spend(result.weight + shape.weight)
            result &= shape
        return result

    def _is_possible(self, shape: Shape, depth: int = _LOOK_DEPTH) -> bool:
        """It is false only if no value fits. It may be true even so."""
        if shape.values is not None:
            return any(self.allows(shape, value, certain=False) for value in shape.values)
        types = shape.types
        if (types & NUMBER and shape.bounds.low <= shape.bounds.high) or any(self.allows(shape, v) for v in _FINITE):
            return True
        if "string" in types and shape.length.low <= shape.length.high:
            self._budget.spend(len(shape.patterns))
            if {~pattern for pattern in shape.patterns}.isdisjoint(shape.patterns):
                return True

        def can_hold(nodes: Iterable[Node]) -> bool:
            return not depth or self._is_possible(self._intersection(node.shape for node in nodes), depth - 1)

        fewest, most = shape.item_count
        if "array" in types and fewest <= most and all(can_hold(shape.item(n)) for n in range(int(min(fewest, 4)))):
            return True
        fewest, most = shape.member_count
        self._budget.spend(len(shape.required) * len(shape.members) // 8)
        members = (shape.member(name, self._patterns, certain=True) for name in shape.required)
        return "object" in types and max(fewest, len(shape.required)) <= most and all(map(can_hold, members))

    def _refined(self, case: Shape, addition: Shape, nesting: int) -> Iterator[Shape]:
        if nesting > _MAX_NESTING:
            raise TooComplex
        plain = replace(addition, unions=(), avoided=()) if addition.unions or addition.avoided else addition
        cases = list(filter(self._is_possible, [self._intersection([case, plain])]))
        for union in addition.unions:
            cases = [new for old in cases for branch in union for new in self._refined(old, branch.shape, nesting + 1)]
        for avoided in addition.avoided:
            share = max(1, _MAX_WAYS // max(1, len(cases)))
            cases = [new for old in cases for new in self._avoiding(old, avoided, share, nesting + 1)]
        return iter(cases)

    def _avoiding(self, case: Shape, avoided: Avoided, most: int, nesting: int) -> list[Shape]:
        """The parts of the case in which no value matches the avoided node."""
        other, source = avoided.node.shape, avoided.source
        if case.gaps or not self._is_possible(self._intersection([case, other])):
            return [case]
        outside = list(filter(self._is_possible, [replace(case, types=case.types - other.types)]))
        case = replace(case, types=case.types & other.types)

        # The output has only listed properties anyway, so forbidding another one costs nothing.
        unlisted = [name for name in other.required if name not in case.listed]
        if unlisted and case.types == OBJECT:
            return [*outside, case & _without(unlisted[0], source)]

        # Giving the object a property that it does not describe, only for its wrong value, is the last resort.
        self._budget.spend(len(case.listed) * (1 + len(case.members)) // 2)
        known = dict.fromkeys(n for n in case.listed if n in case.required or key_of(case.member(n, self._patterns)))
        strangers = [name for name in {**case.listed, **other.listed} if name not in known]
        for opposites in (
            itertools.chain(_opposites(other, source), self._mismatches(case, avoided, known)),
            self._mismatches(case, avoided, strangers),
        ):
            ways = (way for opposite in opposites for way in self._refined(case, opposite, nesting))
            if found := list(itertools.islice((way for way in ways if not way.gaps), most)):
                return outside + found
        is_exact = set(other.stated) <= {"types", "values", "bounds", "length", "patterns", "required"}
        return outside or ([] if is_exact else [replace(case, gaps=(source,))])

    def _mismatches(self, case: Shape, avoided: Avoided, names: Iterable[str]) -> Iterator[Shape]:
        """Shapes in which one of the named properties, or one item, fails the avoided node."""
        other, source = avoided.node.shape, avoided.source
        for name in names if "object" in case.types else ():
            self._budget.spend(1 + len(other.members))
            for node in other.member(name, self._patterns, certain=True):
                if self._has_cases([*case.member(name, self._patterns), wrong := self.negation(node, source)]):
                    yield Shape(types=OBJECT, required=(name,), members=(Members({name: wrong}),))
        for prefix, rest in other.items if "array" in case.types else ():
            for index, node in enumerate(filter(None, [*prefix, rest])):
                self._budget.spend(1 + index // 8)
                if self._has_cases([*case.item(index), wrong := self.negation(node, source)]):
                    items = Items((Node(source, ANYTHING),) * index + (wrong,))
                    yield Shape(types=ARRAY, items=(items,), item_count=Interval(index + 1))
        for node, times in other.contains:
            if times.low:
                yield Shape(types=ARRAY, items=(Items((), self.negation(node, source)),))

    def _has_cases(self, nodes: Sequence[Node]) -> bool:
        is_too_deep = len(self._solving) > _LOOK_DEPTH or key_of(nodes) in self._solving
        return is_too_deep or any(not case.gaps for case in self.cases(nodes))


def _without(name: str, source: Pointer) -> Shape:
    return Shape(types=OBJECT, members=(Members({name: Node(source, NOTHING)}),))


def _opposites(shape: Shape, source: Pointer) -> Iterator[Shape]:
    """Shapes whose values each break one of this shape's own demands."""
    if shape.values is not None:
        yield Shape(excluded=frozenset(shape.values))
    yield from (_without(name, source) for name in shape.required)
    yield from (Shape(types=STRING, patterns=(~pattern,)) for pattern in shape.patterns)
    low, high = (max(-1e308, min(end, 1e308)) for end in shape.bounds)
    if shape.bounds.low > -math.inf:
        yield Shape(types=NUMBER, bounds=Interval(-math.inf, math.nextafter(low, -math.inf)))
    if shape.bounds.high < math.inf:
        yield Shape(types=NUMBER, bounds=Interval(math.nextafter(high, math.inf)))
    for types, name in ((STRING, "length"), (ARRAY, "item_count"), (OBJECT, "member_count")):
        fewest, most = getattr(shape, name)
        spans = [Interval(0, fewest - 1)] * (fewest > 0) + [Interval(most + 1)] * (most < math.inf)
        yield from (replace(Shape(types=types), **{name: span}) for span in spans)  # type: ignore[arg-type]
    yield from (Shape(avoided=tuple(Avoided(branch, source) for branch in union)) for union in shape.unions)
    yield from (avoided.node.shape for avoided in shape.avoided)
