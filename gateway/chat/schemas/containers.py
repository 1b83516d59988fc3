"""Writes the arrays and objects of a case as plain schemas. In these, a tuple of nodes stands for each inner value."""

import itertools
import math
from collections.abc import Iterator, Sequence

from tenure.gateway.chat.conversation import Json
from tenure.gateway.chat.schemas.patterns import Pattern, Patterns, none_of
from tenure.gateway.chat.schemas.refusals import Budget, Pointer, Unenforceable
from tenure.gateway.chat.schemas.scalars import Scalars, counts, format_patterns, string_patterns
from tenure.gateway.chat.schemas.shapes import NOTHING, Interval, Node, Scalar, Shape
from tenure.gateway.chat.schemas.solving import Solver

Inner = tuple[Node, ...]

_MAX_ARRANGEMENTS = 512  # of a set's values or an object's properties, each of which is spelled out
_MAX_NAME_LENGTH = 48  # where a name's length and its pattern must be written as one expression


class Arrays:
    def __init__(self, solver: Solver, budget: Budget) -> None:
        self._solver, self._budget = solver, budget

    def written(self, case: Shape) -> Iterator[Json]:
        """The items that `contains` demands come straight after those that have a schema of their own."""
        fixed = max((len(items.prefix) for items in case.items), default=0)
        self._budget.spend((1 + fixed + sum(int(times.low) for _, times in case.contains)) * case.weight)
        wanted = [node for node, times in case.contains for _ in range(int(times.low))]
        limited = [node for node, times in case.contains if times.high < math.inf]

        def item(index: int) -> Inner:
            own = wanted[index - fixed : index - fixed + 1] if index >= fixed else []
            others = (self._solver.negation(node, node.pointer) for node in limited if node not in own)
            return (*case.item(index), *own, *others)

        prefix, rest = list(map(item, range(fixed + len(wanted)))), item(fixed + len(wanted))
        count = case.item_count & Interval(len(prefix) if wanted else 0)
        if case.unique and not self._solver.cases(rest):
            count &= Interval(0, len(prefix))
        if count.low > count.high or any(times.low > times.high for _, times in case.contains):
            return
        if case.unique and count.high > 1:
            yield from self._sets(None if prefix else self._finite_values(rest), count, case.unique[0])
        else:
            yield {"type": "array", "prefixItems": prefix, "items": rest} | counts("Items", count)

    def _finite_values(self, nodes: Inner) -> list[Scalar] | None:
        values: list[Scalar] = []
        for case in self._solver.cases(nodes):
            values += [] if case.gaps else self._solver.values(case)
            if case.values is None and (others := case.types - {"null", "boolean"}):
                low, high = case.bounds
                if case.gaps or others != {"integer"} or not -(2**53) < low <= high <= min(2**53, low + 100):
                    return None
                integers = (Scalar("integer", n) for n in range(math.ceil(low), math.floor(high) + 1))
                values += (value for value in integers if self._solver.allows(case, value))
        return list(dict.fromkeys(values))

    def _sets(self, values: list[Scalar] | None, count: Interval, source: Pointer) -> Iterator[Json]:
        """A grammar has no memory, so it lists every set: in any order if there are few, or else in listed order."""
        if values is not None and len(values) <= _MAX_ARRANGEMENTS:
            size = int(min(count.high, len(values)))
            sizes = range(int(count.low), size + 1)
            any_order = itertools.permutations(values, size)
            # A list also allows its own beginnings, so only those that cannot be continued are needed.
            shorter = ((*s, values[-1]) for n in sizes[:-1] if n for s in itertools.combinations(values[:-1], n - 1))
            in_order = itertools.chain(itertools.combinations(values, size), shorter)
            for arrangements in (any_order, in_order) if sizes else ((),):
                if len(lists := list(itertools.islice(arrangements, _MAX_ARRANGEMENTS + 1))) <= _MAX_ARRANGEMENTS:
                    self._budget.spend(len(lists) * (1 + size))
                    items = {value: (Node(source, Shape(values={value: None})),) for value in values}
                    for listed in lists:
                        schema = {"type": "array", "prefixItems": [items[value] for value in listed]}
                        yield schema | counts("Items", count & Interval(0, len(listed)))
                    return
        problem = "is enforced only for items that come from a short list, such as an enum of up to 10 values."
        raise Unenforceable(source, f"{problem} Use a plain array, and remove its duplicates yourself.")


class Objects:
    def __init__(self, solver: Solver, scalars: Scalars, patterns: Patterns, budget: Budget) -> None:
        self._solver, self._scalars, self._patterns, self._budget = solver, scalars, patterns, budget

    def written(self, case: Shape, at: Pointer) -> Iterator[Json]:
        spellings = [s for s in self._solver.cases(case.names) if "string" in s.types and not s.gaps]
        enumerated = [name for s in spellings for kind, name in self._solver.values(s) if kind == "string"]
        count, required = case.member_count, list(case.required)
        is_closed = any(members.closes for members in case.members) and not any(m.rest for m in case.members)
        is_closed &= count.low <= len(case.listed) or any(members.patterned for members in case.members)

        named: dict[str, Inner] = {}
        for name in {**case.listed, **dict.fromkeys(enumerated if not (is_closed and case.listed) else ())}:
            self._budget.spend(2 + len(case.members) + len(spellings))
            is_allowed = any(self._solver.allows(spelling, Scalar("string", name)) for spelling in spellings)
            named[name] = tuple(case.member(name, self._patterns)) if is_allowed else (Node(at, NOTHING),)
        self._budget.spend(len(named) ** 2 // 20)  # the time that llguidance takes grows with their square
        unnamed = self._unnamed(case, [s for s in spellings if s.values is None], list(named), is_closed, at)
        whole = {"type": "object", "properties": named, "required": required}

        needed = set(required)
        optional = [name for name, nodes in named.items() if name not in needed and self._solver.cases(nodes)]
        missing, room = int(max(0, count.low - len(required))), count.high - len(required)
        if not missing and room >= (math.inf if unnamed else len(optional)):
            yield whole | unnamed
            return
        if missing > room:
            return
        # llguidance can count either the listed properties or the others, and a model could repeat one of the others.
        if unnamed and missing <= 1:
            forbidden = dict.fromkeys(optional, (Node(at, NOTHING),))
            yield whole | unnamed | {"properties": named | forbidden} | counts("Properties", count)
        elif unnamed and missing > len(optional):
            raise Unenforceable(at / "minProperties", "is enforced above 1 only with properties that the schema lists.")
        if missing <= 1 and optional and room == 1:
            yield whole | counts("Properties", count)
            return
        kept = int(min(room, len(optional)))
        if math.comb(len(optional), kept) * math.comb(kept, missing) > _MAX_ARRANGEMENTS:
            keyword = "minProperties" if missing else "maxProperties"
            raise Unenforceable(at / keyword, f"leaves more than {_MAX_ARRANGEMENTS} ways to choose the properties.")
        for allowed in itertools.combinations(optional, kept):
            for demanded in itertools.combinations(allowed, missing):
                self._budget.spend(len(named))
                # The demanded properties are the first that are present, so that the parser follows one choice only.
                later = allowed[allowed.index(demanded[-1]) + 1 :] if demanded else allowed
                names = {*required, *demanded, *later}
                properties = {name: nodes for name, nodes in named.items() if name in names}
                yield whole | {"properties": properties, "required": [*required, *demanded]}

    def _unnamed(self, case: Shape, spellings: list[Shape], named: list[str], is_closed: bool, at: Pointer) -> Json:
        """The schemas of the properties whose names the model chooses. No name may match two of the patterns."""
        if not spellings:
            return {}
        patterns = list(dict.fromkeys(pattern for members in case.members for pattern in members.patterned))
        self._budget.spend(len(patterns) * (len(patterns) + len(case.members)))
        rule = self._name_patterns(spellings[0], bool(patterns), at / "propertyNames")
        values = {p: tuple(filter(None, (m.patterned.get(p, m.rest) for m in case.members))) for p in patterns}
        rest = tuple(members.rest for members in case.members if members.rest)
        is_open = not is_closed and bool(self._solver.cases(rest))

        # llguidance sees only the narrow reading, so it would give another schema to a name in the wide one.
        is_disputed = (is_open or len(patterns) > 1) and any(pattern.has_shorthand for pattern in patterns)
        if not (rule or is_disputed or any(self._patterns.matches(p, name) for p in patterns for name in named)):
            patterned = {self._patterns.combined([pattern]): nodes for pattern, nodes in values.items()}
            if not patterns or not self._scalars.problem({"patternProperties": dict.fromkeys(patterned, True)}):
                others = {"additionalProperties": rest} if is_open else {}
                return others | ({"patternProperties": patterned} if patterned else {})

        regions = [([p, *(~other for other in patterns if other != p)], nodes) for p, nodes in values.items()]
        regions += [([~pattern for pattern in patterns], rest)] if is_open else []
        patterned = {}
        for region, nodes in regions:
            try:
                patterned |= dict.fromkeys(self._expression([*region, *rule], named, list(patterned), at), nodes)
            except Unenforceable:
                if not (named or patterned):  # an object that has other properties can do without these
                    raise
        return {"patternProperties": patterned} if patterned else {}

    def _expression(self, region: list[Pattern], named: list[str], earlier: list[str], at: Pointer) -> list[str]:
        """One expression for the names that match all of these patterns and are not listed, if there are any."""
        taken = [name for name in named if all(self._patterns.matches(pattern, name) for pattern in region)]
        expression = self._patterns.combined([*region, *([none_of(taken, at / "properties")] if taken else [])])
        checks = (
            {"type": "string", "pattern": expression},
            {"patternProperties": dict.fromkeys([*earlier, expression], True)},
        )
        return [expression] if all(self._scalars.is_satisfiable(check, region[0].source) for check in checks) else []

    def _name_patterns(self, spelling: Shape, has_others: bool, at: Pointer) -> Sequence[Pattern]:
        patterns = string_patterns(spelling, at) or format_patterns(spelling, at)
        low, high = spelling.length
        if (patterns or has_others) and high < math.inf:
            high = min(high, max(low, _MAX_NAME_LENGTH))
        length = Pattern(f"^[^]{{{low},{high if high < 10**9 else ''}}}$", at)
        return [*patterns, length] if spelling.length != Interval() else patterns
