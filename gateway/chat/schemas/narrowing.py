"""Writes a client's schema as a plain one, which has only what llguidance enforces and no part that no value fits."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llguidance import LLTokenizer

from tenure.gateway.chat.conversation import Json, Schema
from tenure.gateway.chat.schemas.branching import Branching
from tenure.gateway.chat.schemas.containers import Arrays, Inner, Objects
from tenure.gateway.chat.schemas.definitions import Definition, obstacle
from tenure.gateway.chat.schemas.forcing import Forcing
from tenure.gateway.chat.schemas.lexing import Lexer
from tenure.gateway.chat.schemas.patterns import Patterns
from tenure.gateway.chat.schemas.reading import Reader
from tenure.gateway.chat.schemas.refusals import Budget, Pointer, TooComplex, Unenforceable, unenforceable
from tenure.gateway.chat.schemas.scalars import Scalars, enum
from tenure.gateway.chat.schemas.shapes import ANYTHING, NUMBER, OBJECT, Node, Shape
from tenure.gateway.chat.schemas.solving import Key, Solver, key_of
from tenure.gateway.errors import ApiError

_MAX_DEFINITIONS = 4000  # llguidance recurses through them, and running out of stack would end the process
_BULKY_KEYWORDS = "enum", "uniqueItems", "minProperties", "maxProperties", "anyOf", "oneOf", "properties", "pattern"


class _Part(NamedTuple):
    size: int  # in steps
    definition: Definition
    subject: str


class Narrower:
    """For one request. Its results have no definition's name in common, so they can be joined in one schema."""

    def __init__(self, tokenizer: LLTokenizer | None = None) -> None:
        """The tokenizer is that of the model. Costly patterns are tried on its vocabulary."""
        self._budget = budget = Budget()
        patterns = Patterns(budget)
        self._solver, self._scalars = Solver(patterns, budget), Scalars(patterns, budget)
        self._arrays = Arrays(self._solver, budget)
        self._objects = Objects(self._solver, self._scalars, patterns, budget)
        lexer = Lexer(tokenizer, patterns, budget)
        self._branching, self._forcing = Branching(lexer, budget), Forcing(lexer, budget)
        self._parts: list[_Part] = []
        self._names: dict[Definition, str] = {}
        self._current = Node(Pointer(), ANYTHING)  # it is blamed if the budget runs out

    def answer(self, schema: Schema) -> Json:
        return self._narrowed(schema, ANYTHING, "The response's schema")

    def parameters(self, tool: str, schema: Schema) -> Json:
        if schema.get("type", "object") not in ("object", None) and not isinstance(schema["type"], list):
            problem = f"The parameters of the tool {tool[:100]!r} must be a schema of type `object`"
            raise ApiError(400, "unsupported_schema", f"{problem}, but `type` at #/type names another.")
        return self._narrowed(schema, Shape(types=OBJECT), f"The schema of the tool {tool[:100]!r}")

    def refusal_of_whole(self, problem: str) -> ApiError:
        """The results may be too large together for one grammar. This names their largest part."""
        if not self._parts:
            return ApiError(400, "unsupported_schema", f"The schemas cannot be enforced as a whole, at #: {problem}")
        _, definition, subject = max(self._parts, key=lambda part: part.size)
        advice = "is the largest part of a grammar that is too large as a whole. Split it up."
        return unenforceable(subject, Unenforceable(definition.place(*_BULKY_KEYWORDS), advice))

    def _narrowed(self, schema: Schema, shape: Shape, subject: str) -> Json:
        self._current = Node(Pointer(), ANYTHING, list(schema)[:10])
        try:
            root = Reader(schema, self._budget).read()
            definitions = self._definitions((root, Node(root.pointer, shape)))
            satisfiable = self._find_satisfiable(definitions)
            written = self._written(definitions[0], subject)
            for definition in self._branching.check(definitions[0]):
                self._current = definition.node
            self._current = root
            self._forcing.check(satisfiable)
            return written
        except Unenforceable as error:
            raise unenforceable(subject, error) from None
        except (TooComplex, RecursionError):
            culprit = f"{_quoted(self._current.keywords)} at {self._current.pointer}"
            problem = f"it is too complex. The limit on work was reached in {culprit}. Simplify it, or split it up."
            raise unenforceable(subject, problem) from None

    def _definitions(self, root: Inner) -> list[Definition]:
        """One for each combination of nodes that a value can meet. The root's is the first."""
        definitions = [Definition(root)]
        known: dict[Key, Definition] = {key_of(root): definitions[0]}

        def linked(value: Any) -> Any:
            self._budget.spend(1)
            if isinstance(value, tuple):
                if (key := key_of(value)) not in known:
                    definitions.append(known.setdefault(key, Definition(value)))
                return known[key]
            if isinstance(value, dict):
                return {name: linked(part) for name, part in value.items()}
            return list(map(linked, value)) if isinstance(value, list) else value

        for definition in definitions:  # the list grows as it is read
            if not key_of(definition.nodes):
                definition.options.append({})
                continue
            self._current = definition.node
            for case in self._solver.cases(definition.nodes):
                if case.gaps:
                    definition.gap = case.gaps[0]
                else:
                    definition.options += map(linked, self._options(case, self._current.pointer))
        return definitions

    def _options(self, case: Shape, at: Pointer) -> Iterator[Json]:
        if not case.stated:
            yield {}
            return
        if values := self._solver.values(case):
            yield enum(values, at)
        if case.values is None:
            yield from self._scalars.strings(case, at) if "string" in case.types else ()
            yield from self._scalars.numbers(case, at) if case.types & NUMBER else ()
            yield from self._arrays.written(case) if "array" in case.types else ()
            yield from self._objects.written(case, at) if "object" in case.types else ()

    def _find_satisfiable(self, definitions: list[Definition]) -> list[Definition]:
        """A value must end, so a definition that always needs itself is not satisfiable. Each follows what it needs."""
        satisfiable: list[Definition] = []
        while found := [d for d in reversed(definitions) if not d.is_satisfiable and self._mark(d)]:
            self._budget.spend(len(definitions) - len(found))
            satisfiable += found
        return satisfiable

    def _mark(self, definition: Definition) -> bool:
        self._budget.spend(sum(1 + len(option.get("properties", ())) // 4 for option in definition.options))
        definition.is_satisfiable = any(obstacle(option) is None for option in definition.options)
        return definition.is_satisfiable

    def _written(self, root: Definition, subject: str) -> Json:
        if not root.is_satisfiable:
            raise _why_not(root, self._solver)
        pending: dict[Definition, None] = {}

        def plain(value: Any) -> Any:
            self._budget.spend(1 + (len(value) // 4 if isinstance(value, str) else 0))  # this bounds the result's size
            if isinstance(value, list):
                return list(map(plain, value))
            if isinstance(value, dict):
                return {plain(name): plain(part) for name, part in value.items()}
            if not isinstance(value, Definition):
                return value
            if not value.is_satisfiable:
                if _cause(value).gap:  # it would be wrong to leave out an optional value that the client could get
                    raise _why_not(value, self._solver)
                return False
            if value.is_small:
                return body(value)
            if value not in self._names:
                if len(self._names) >= _MAX_DEFINITIONS:
                    raise TooComplex
                self._names[value], pending[value] = str(len(self._names)), None
            return {"$ref": f"#/$defs/{self._names[value]}"}

        def body(definition: Definition) -> Json:
            before = self._budget.steps
            options = [_closed(plain(option)) for option in definition.usable]
            self._parts.append(_Part(self._budget.steps - before, definition, subject))
            return {"anyOf": options} if options[1:] else options[0]

        schema, written = body(root), {}
        while pending:
            definition = pending.popitem()[0]
            written[self._names[definition]] = body(definition)
        return schema | {"$defs": written} if written else schema


def _closed(option: Json) -> Json:
    if option.get("type") != "object" or option.setdefault("additionalProperties", False) is not False:
        return option
    if "patternProperties" not in option:
        option["properties"] = {name: schema for name, schema in option["properties"].items() if schema is not False}
    return option


def _cause(definition: Definition) -> Definition:
    """Follows what a definition that is not satisfiable needs, as far as that goes."""
    seen = {definition}
    while not definition.gap and definition.options and (inner := obstacle(definition.options[0])):
        if inner in seen:
            break
        seen.add(definition := inner)
    return definition


def _why_not(definition: Definition, solver: Solver) -> Unenforceable:
    cause = _cause(definition)
    if cause.gap:
        return Unenforceable(cause.gap, "rules out values in a way that leaves none that a grammar can describe.")
    node = (cause if cause.options else Definition(tuple(solver.contradiction(cause.nodes)))).node
    if cause.options:
        return Unenforceable(node.pointer / "$ref", "makes every value contain another like it, so none could end.")
    keywords = list(node.keywords)
    if not keywords:
        return Unenforceable(node.pointer, "allows no value, but one is required.")
    others = _quoted(keywords[:-1])
    return Unenforceable(node.pointer / keywords[-1], f"allows no value{others and ', together with '}{others}.")


def _quoted(keywords: Iterable[str]) -> str:
    return ", ".join(f"`{keyword[:100]}`" for keyword in keywords)
