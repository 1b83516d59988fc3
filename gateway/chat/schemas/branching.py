"""Refuses a schema that leaves llguidance's Earley parser too many ways to go on at some point of the output.

The parser follows all the options that fit the text so far, and holds an item for each thing that may come next in any
of them. The walk here finds which options may be followed together. It may overestimate them, but never misses one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tenure.gateway.chat.conversation import Json
from tenure.gateway.chat.schemas.definitions import Definition, is_scalar, unnamed
from tenure.gateway.chat.schemas.lexing import Lexer
from tenure.gateway.chat.schemas.limits import MAX_ROW_ITEMS
from tenure.gateway.chat.schemas.refusals import Budget, Unenforceable

_ITEMS_PER_CHOICE = 4  # for an optional property, or for each binary digit of a limit on a count
_UNIONS = "anyOf", "oneOf", "if", "not", "dependencies", "dependentRequired", "dependentSchemas"
_ARRANGEMENTS = "uniqueItems", "minProperties", "maxProperties", "enum"  # these are written as unions too


class _Rivals(NamedTuple):
    """The definitions that one value of the output may be read by."""

    definitions: tuple[Definition, ...]
    union: Definition  # the one whose options led to them all, which may be that of an enclosing value


class _Object(NamedTuple):
    option: Json
    names: list[str]
    required: set[str]


class Branching:
    """For one request."""

    def __init__(self, lexer: Lexer, budget: Budget) -> None:
        self._lexer, self._budget = lexer, budget

    def check(self, root: Definition) -> Iterator[Definition]:
        """Yields each definition as its turn comes, so that the caller knows which to blame if the budget runs out."""
        pending, seen = [_Rivals((root,), root)], {frozenset([root])}
        for rivals in pending:  # the list grows as it is read
            yield rivals.union
            for inner in self._inner_values(rivals):
                definitions = tuple(definition for definition in dict.fromkeys(inner) if definition.is_satisfiable)
                if definitions and (key := frozenset(definitions)) not in seen:
                    seen.add(key)
                    pending.append(_Rivals(definitions, rivals.union if definitions[1:] else definitions[0]))

    def _inner_values(self, rivals: _Rivals) -> Iterator[list[Definition]]:
        options = [option for definition in rivals.definitions for option in definition.usable]
        self._budget.spend(1 + len(options))
        self._lexer.check_values(list(filter(is_scalar, options)), rivals.definitions)
        arrays = [option for option in options if option.get("type") == "array"]
        objects = [option for option in options if option.get("type") == "object"]
        _check_row(len(arrays) + len(objects) + len(rivals.definitions), rivals, is_union=True)
        yield from self._items(arrays, rivals)
        yield from self._members(objects, rivals)

    def _items(self, arrays: list[Json], rivals: _Rivals) -> Iterator[list[Definition]]:
        """For each index, the definitions of the item there."""
        if not arrays:
            return
        longest = max(len(array["prefixItems"]) for array in arrays)
        optional = max(len(array["prefixItems"][array.get("minItems", 0) :]) for array in arrays)
        _check_row(sum(map(_array_width, arrays)) + optional, rivals, is_union=len(arrays) > 1)
        for index in range(longest + 1):
            self._budget.spend(1 + len(arrays) // 4)
            items = (a["prefixItems"][index] if index < len(a["prefixItems"]) else a.get("items") for a in arrays)
            yield list(filter(None, items))

    def _members(self, options: list[Json], rivals: _Rivals) -> Iterator[list[Definition]]:
        """For each name, the definitions of its value. Objects part ways where they require different text."""
        objects = [_Object(option, list(option["properties"]), set(option["required"])) for option in options]
        groups = [(objects, 0)] if objects else []
        for group, at in groups:  # the list grows as it is read
            self._budget.spend(len(group))
            if len(group) == 1 or not all(at < len(o.names) and o.names[at] in o.required for o in group):
                yield from self._remaining_members(group, at, rivals)
                continue
            by_name = defaultdict[str, list[_Object]](list)
            for member in group:
                by_name[member.names[at]].append(member)
            for name, same in by_name.items():
                values = [member.option["properties"][name] for member in same]
                yield values
                groups += [([same[index] for index in indices], at + 1) for indices in self._tagged_alike(values)]

    def _tagged_alike(self, values: list[Definition]) -> Iterable[tuple[int, ...]]:
        """The groups of these definitions that one value may fit, as indices."""
        if len(set(values)) == 1 or not all("enum" in option for value in values for option in value.usable):
            return [tuple(range(len(values)))]
        by_tag = defaultdict[object, list[int]](list)
        for index, value in enumerate(values):
            tags = dict.fromkeys(tag for option in value.usable for tag in option["enum"])
            self._budget.spend(1 + len(tags) // 4)
            for tag in tags:
                by_tag[tag].append(index)
        return dict.fromkeys(map(tuple, by_tag.values()))

    def _remaining_members(self, group: list[_Object], at: int, rivals: _Rivals) -> Iterator[list[Definition]]:
        """From here on, any of the objects may be followed together with any other."""
        _check_row(sum(_object_width(member, at) for member in group), rivals, is_union=len(group) > 1)
        patterns = [pattern for member in group for pattern in member.option.get("patternProperties", ())]
        self._lexer.check_names(patterns, rivals.definitions)
        others = list(dict.fromkeys(value for member in group for value in unnamed(member.option)))
        if len(group) == 1:
            option, names, _ = group[0]
            yield from ([value] for value in (*map(option["properties"].get, names[at:]), *others))
            return
        by_name = defaultdict[str, list[Definition]](list)
        for option, names, _ in group:
            self._budget.spend(len(names) * (1 + len(others)) // 4)
            for name in names[at:]:
                by_name[name].append(option["properties"][name])
        yield from (values + others for values in (*by_name.values(), []))


def _array_width(array: Json) -> int:
    counted = max(array.get("minItems", 0), array.get("maxItems", 0)) - len(array["prefixItems"])
    return _ITEMS_PER_CHOICE * (1 + max(0, counted).bit_length())


def _object_width(member: _Object, at: int) -> int:
    option = member.option
    optional = sum(name not in member.required for name in member.names[at:])
    repeated = len(unnamed(option)) + 2 + option.get("maxProperties", 0).bit_length() if unnamed(option) else 0
    return 1 + _ITEMS_PER_CHOICE * (optional + int(repeated))


def _check_row(items: int, rivals: _Rivals, *, is_union: bool) -> None:
    if items <= MAX_ROW_ITEMS:
        return
    problem = f"leaves too many ways to go on at one point of the output: {items} parser items, of {MAX_ROW_ITEMS}."
    if is_union:
        advice = "Use fewer alternatives or optional properties, or begin each object with a required constant."
        raise Unenforceable(rivals.union.place(*_UNIONS, *_ARRANGEMENTS), f"{problem} {advice}")
    place = rivals.definitions[0].place("properties", "patternProperties", "prefixItems", "items")
    raise Unenforceable(place, f"{problem} Require more of its parts, or nest them in groups.")
