"""Refuses a schema that dictates a long stretch of the output, since each token of it would stall the model thread."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tenure.gateway.chat.conversation import Json
from tenure.gateway.chat.schemas.definitions import Definition, unnamed
from tenure.gateway.chat.schemas.lexing import Lexer
from tenure.gateway.chat.schemas.limits import MAX_FORCED_BYTES
from tenure.gateway.chat.schemas.refusals import Budget, Unenforceable

_MARK_BYTES = 4  # a bracket or a separator counts for more than its length, because it is a step of the parser


class _Forced(NamedTuple):
    """The most bytes in a row that leave the model no choice: at the start of a text, at its end, and anywhere."""

    head: int = 0
    tail: int = 0
    longest: int = 0
    is_whole: bool = False  # the text has no choice in it at all

    def then(self, other: "_Forced") -> "_Forced":
        joint = self.tail + other.head
        return _Forced(
            head=joint if self.is_whole else self.head,
            tail=joint if other.is_whole else other.tail,
            longest=max(self.longest, joint, other.longest),
            is_whole=self.is_whole and other.is_whole,
        )

    def repeated(self, times: int) -> "_Forced":
        if self.is_whole or not times:
            return _whole(self.longest * times)
        return self.then(self) if times > 1 else self

    def optional(self) -> "_Forced":
        return _Forced(tail=self.tail, longest=self.longest)


def _whole(size: int) -> _Forced:
    return _Forced(size, size, size, is_whole=True)


_MARK, _CHOICE = _whole(_MARK_BYTES), _Forced()


class Forcing:
    """For one request."""

    def __init__(self, lexer: Lexer, budget: Budget) -> None:
        self._lexer, self._budget = lexer, budget
        self._known: dict[Definition, _Forced] = {}

    def check(self, definitions: Iterable[Definition]) -> None:
        """Each definition comes after those that it cannot do without. Any other that is not yet known is a choice."""
        for definition in definitions:
            self._known[definition] = forced = _any_of([self._option(option) for option in definition.usable])
            if forced.longest > MAX_FORCED_BYTES:
                place = definition.place("const", "enum", "minItems", "minContains", "pattern", "required")
                problem = f"dictates more than {MAX_FORCED_BYTES} bytes of the output in a row."
                raise Unenforceable(place, f"{problem} Leave out what is constant, and add it yourself.")

    def _option(self, option: Json) -> _Forced:
        if option.get("type") not in ("array", "object"):
            return self._scalar(option)
        forced = _MARK
        for part in self._items(option) if option["type"] == "array" else self._members(option):
            self._budget.spend(1)
            forced = forced.then(part)
        return forced.then(_MARK)

    def _scalar(self, option: Json) -> _Forced:
        if "enum" in option:
            size = max(len(json.dumps(value, ensure_ascii=False).encode(errors="replace")) for value in option["enum"])
            return _Forced(size, size, size, is_whole=len(option["enum"]) == 1)
        is_pinned = option.get("maxLength") == 0 or ("minimum" in option and option["minimum"] == option.get("maximum"))
        if not (is_pinned or "allOf" in option or "multipleOf" in option):
            return _CHOICE
        size, is_whole = self._lexer.forced_start(option)
        return _whole(size) if is_whole else _Forced(head=size, longest=size)

    def _items(self, array: Json) -> Iterator[_Forced]:
        prefix, least = array["prefixItems"], array.get("minItems", 0)
        for index, definition in enumerate(prefix):
            item = self._after(_MARK, definition)
            yield item if index < least else item.optional()
        if (rest := array.get("items")) and rest.is_satisfiable:
            item, count = self._after(_MARK, rest), max(least, len(prefix))
            yield item.repeated(count - len(prefix))
            if array.get("maxItems") != count:
                yield item.optional()

    def _members(self, option: Json) -> Iterator[_Forced]:
        required = set(option["required"])
        for name, value in option["properties"].items():
            if value.is_satisfiable:
                member = self._after(_whole(len(name.encode(errors="replace")) + 2 * _MARK_BYTES), value)
                yield member if name in required else member.optional()
        yield from (self._after(_MARK, value).optional() for value in unnamed(option) if value.is_satisfiable)

    def _after(self, start: _Forced, definition: Definition) -> _Forced:
        return start.then(self._known.get(definition, _CHOICE))


def _any_of(options: list[_Forced]) -> _Forced:
    """Options that are whole and equally long may be the same text, and then they are no choice."""
    if len(set(options)) == 1:
        return options[0]
    heads, tails, longest, _ = zip(*options, strict=True)
    return _Forced(max(heads), max(tails), max(longest))
