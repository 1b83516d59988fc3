"""Matches a schema's patterns against known strings, and restates them in forms that llguidance takes."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from tenure.gateway.chat.schemas import regex as rx
from tenure.gateway.chat.schemas import rust_regex
from tenure.gateway.chat.schemas.automaton import Automaton
from tenure.gateway.chat.schemas.refusals import Budget, Pointer, TooComplex, Unenforceable

_NOTHING = r"^[^\s\S]$"
_MAX_CHARACTERS = 10_000
_MAX_UNPAIRED, _PAIRING_STEPS = 2, 1000
_SMALL_COUNT = 8
_UNICODE_STEPS = 2000  # llguidance takes milliseconds to build each class such as `\p{L}`


@dataclass(frozen=True)
class Pattern:
    """It may match anywhere in a string. If it is negated, it must match nowhere."""

    text: str
    source: Pointer = field(compare=False)
    negated: bool = False

    @property
    def has_shorthand(self) -> bool:
        """Whether it has a class that validators disagree on."""
        return bool(re.search(r"\\[bdsw]|(?<!\\)\.", self.text, re.IGNORECASE))

    def __invert__(self) -> "Pattern":
        return Pattern(self.text, self.source, not self.negated)


def none_of(strings: Iterable[str], source: Pointer) -> Pattern:
    escaped = ("".join(c if c.isalnum() else f"\\{c}" for c in string) for string in sorted(strings))
    return Pattern(f"^(?:{'|'.join(escaped)})(?![^])", source, negated=True)


def nests_counts(expression: str) -> bool:
    """Whether it counts repetitions of something that has a count of its own, as `(a{1,30}b?){1,50}` does."""

    def depth(regex: rx.Regex) -> int:
        match regex:
            case rx.Sequence(parts) | rx.Alternation(parts):
                return max(map(depth, parts), default=0)
            case rx.Repeat(body, least, most):
                return depth(body) + ((most or least) > _SMALL_COUNT)
        return 0

    with suppress(rx.RegexError):
        return depth(rx.Parser(expression, wide=False).parse()) > 1
    return False


class Patterns:
    """For one request."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._automata: dict[Pattern, Automaton] = {}
        self._combined: dict[tuple[Pattern, ...], str] = {}

    def matches(self, pattern: Pattern, text: str) -> bool:
        """Whether every validator would say that it does."""
        with _blaming(pattern):
            if pattern not in self._automata:
                self._automata[pattern] = Automaton(self._parsed(pattern), self._budget)
            return self._automata[pattern].accepts(text)

    def may_match(self, pattern: Pattern, text: str) -> bool:
        """Whether any validator would say that it does."""
        return not self.matches(~pattern, text)

    def separately(self, pattern: Pattern) -> list[str]:
        """Expressions that a string must all match. A leading look-ahead is one of its own, which keeps each small."""
        try:
            regex = self._parsed(pattern)
        except rx.RegexError as error:
            if pattern.negated or not isinstance(error, rx.OtherDialect):
                raise Unenforceable(pattern.source, f"{error}.") from None
            self._budget.spend(_UNICODE_STEPS * (pattern.text.count("[") + pattern.text.count("\\")))
            return [rust_regex.narrowed(pattern.text)]  # pydantic's patterns are in Rust's dialect
        parts, leading = list(regex.parts if isinstance(regex, rx.Sequence) else [regex]), list[rx.Regex]()
        while parts and isinstance(first := parts[0], rx.LookAhead | rx.LookBehind):
            leading.append(first.body if isinstance(first, rx.LookAhead) and not first.negated else first)
            del parts[0]
        with _blaming(pattern):
            demands = self._paired([part for part in leading if part != rx.START])
            return [*demands, self._plain(rx.Sequence(tuple(parts)))]

    def combined(self, patterns: Sequence[Pattern]) -> str:
        """One expression for the strings that match them all."""
        if (key := tuple(patterns)) not in self._combined:
            with _blaming(patterns[0]):
                ahead = tuple(rx.LookAhead(self._parsed(pattern), negated=False) for pattern in patterns)
                self._combined[key] = self._plain(rx.Sequence(ahead) if patterns[1:] else ahead[0].body)
        return self._combined[key]

    def are_small(self, expressions: Sequence[str], steps: int) -> bool:
        """Whether one DFA that follows all of these expressions at once can be built in so many steps."""
        trial = Budget(steps)
        try:
            parsed = (_from_start(rx.Parser(text, wide=False).parse()) for text in expressions)
            trial.spend(sum(map(len, expressions)) // 10)
            Automaton(rx.Alternation(tuple(parsed)), trial).determinized()
        except (rx.RegexError, TooComplex):
            return False
        finally:
            self._budget.spend(trial.steps)
        return True

    def _paired(self, demands: list[rx.Regex]) -> list[str]:
        """The lexer's work doubles with each expression that it intersects, so many small ones are joined in pairs."""
        expressions = list(map(self._plain, demands))
        if len(demands) <= _MAX_UNPAIRED:
            return expressions
        paired: list[str] = []
        for at in range(0, len(demands), 2):
            if len(pair := expressions[at : at + 2]) == 2 and self.are_small(pair, _PAIRING_STEPS):
                pair = [self._plain(rx.Sequence(tuple(rx.LookAhead(d, negated=False) for d in demands[at : at + 2])))]
            paired += pair
        return paired

    def _parsed(self, pattern: Pattern) -> rx.Regex:
        """An expression that matches at the start of the strings that the pattern allows."""
        if len(pattern.text) > _MAX_CHARACTERS:
            raise rx.RegexError(f"needs a pattern of more than {_MAX_CHARACTERS} characters")
        self._budget.spend(2 * len(pattern.text) + _UNICODE_STEPS * pattern.text.lower().count(r"\p"))
        regex = _from_start(rx.Parser(pattern.text, wide=pattern.negated).parse())
        return rx.LookAhead(regex, negated=True) if pattern.negated else regex

    def _plain(self, regex: rx.Regex) -> str:
        with suppress(rx.RegexError):
            return f"^{rx.written(_to_end(regex))}$"
        expression = Automaton(regex, self._budget).expression()
        return _NOTHING if expression is None else f"^{expression}$"


@contextmanager
def _blaming(pattern: Pattern) -> Iterator[None]:
    try:
        yield
    except rx.RegexError as error:
        raise Unenforceable(pattern.source, f"{error}.") from None


def _from_start(regex: rx.Regex) -> rx.Regex:
    match regex:
        case rx.Alternation(options):
            return rx.Alternation(tuple(map(_from_start, options)))
        case rx.Sequence((rx.START, *rest)):
            return rx.Sequence(tuple(rest))
    return rx.Sequence((rx.ANY_TEXT, *(regex.parts if isinstance(regex, rx.Sequence) else [regex])))


def _to_end(regex: rx.Regex) -> rx.Regex:
    match regex:
        case rx.Alternation(options):
            return rx.Alternation(tuple(map(_to_end, options)))
        case rx.Sequence((*rest, last)):
            return rx.Sequence((*rest, _to_end(last)))
    return rx.Sequence(() if regex == rx.END else (regex, rx.ANY_TEXT))
