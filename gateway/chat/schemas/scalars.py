"""Writes the strings and numbers of a case as plain schemas."""

import decimal
import json
import math
from collections.abc import Iterator
from fractions import Fraction

from llguidance import LLMatcher

from tenure.gateway.chat.conversation import Json
from tenure.gateway.chat.schemas.patterns import Pattern, Patterns, none_of
from tenure.gateway.chat.schemas.refusals import Budget, Pointer, Unenforceable
from tenure.gateway.chat.schemas.shapes import LONGEST, NUMBER, Interval, Scalar, Shape

_LARGEST, _SMALLEST = 9 * 10**18, 1e-20  # the bounds that llguidance can spell out digit by digit
_EXACT = 2**53  # llguidance reads a number exactly if its digits, without the point, are no more than this

_DATE = (
    r"(?:(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    r"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    r"|(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)"
)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_UUID = "H{8}-H{4}-VH{3}-RH{3}-H{12}".replace("H", "[0-9a-fA-F]")
# llguidance's own dates and times allow 29 February in any year and a 61st second, which most parsers refuse.
_FORMAT_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": _UUID.replace("V", "[0-9a-fA-F]").replace("R", "[0-9a-fA-F]"),
    **{f"uuid{version}": _UUID.replace("V", version).replace("R", "[89abAB]") for version in "1345678"},
}
FORMAT_EXPRESSIONS = frozenset(f"^{pattern}$" for pattern in _FORMAT_PATTERNS.values())
_BUILT_IN_FORMATS = "duration", "email", "hostname", "ipv4", "ipv6", "uri"


def format_patterns(case: Shape, at: Pointer) -> list[Pattern]:
    return [Pattern(f"^{_FORMAT_PATTERNS[name]}$", at / "format") for name in case.formats if name in _FORMAT_PATTERNS]


def string_patterns(case: Shape, at: Pointer) -> list[Pattern]:
    excluded = [value for kind, value in case.excluded if kind == "string"]
    return [*case.patterns, *([none_of(excluded, at / "not")] if excluded else [])]


def counts(unit: str, span: Interval) -> Json:
    """Such as `minItems` and `maxItems`."""
    return ({"min" + unit: span.low} if span.low else {}) | ({"max" + unit: span.high} if span.high < LONGEST else {})


def enum(values: list[Scalar], at: Pointer) -> Json:
    digits = (str(abs(value)).partition("e")[0].replace(".", "") for kind, value in values if kind in NUMBER)
    if any(int(number) > _EXACT for number in digits):
        raise Unenforceable(at / "enum", "has a number with too many digits to be written exactly. Use a string.")
    typed: Json = {"type": "string"} if all(kind == "string" for kind, _ in values) else {}
    return typed | {"enum": [value for _, value in values]}


class Scalars:
    """For one request."""

    def __init__(self, patterns: Patterns, budget: Budget) -> None:
        self._patterns, self._budget = patterns, budget
        self._problems: dict[str, str] = {}

    def strings(self, case: Shape, at: Pointer) -> Iterator[Json]:
        if case.length.low > case.length.high:
            return
        plain, patterns = {"type": "string"} | counts("Length", case.length), string_patterns(case, at)
        demanded = [{"pattern": text} for pattern in patterns for text in self._patterns.separately(pattern)]
        if patterns[1:] and self.problem(plain | {"allOf": demanded}):  # llguidance gives up on some intersections
            demanded = [{"pattern": self._patterns.combined(patterns)}]
        formats = [{"pattern": pattern.text} for pattern in format_patterns(case, at)]
        formats += [{"format": name} for name in case.formats if name in _BUILT_IN_FORMATS]
        # A format is only an annotation, so it gives way to a pattern or a length that contradicts it.
        if formats and not self.problem(schema := plain | {"allOf": demanded + formats}):
            yield schema
        elif not demanded:
            yield plain
        elif self.is_satisfiable(schema := plain | {"allOf": demanded}, patterns[0].source):
            yield schema

    def numbers(self, case: Shape, at: Pointer) -> Iterator[Json]:
        """There is no way to say "not whole", so if integers are ruled out, only a short range of fractions is left."""
        low, high = case.bounds
        holes = sorted(value for kind, value in case.excluded if kind in NUMBER and low <= value <= high)
        if "integer" not in case.types:
            first = math.floor(max(-_LARGEST, low if low > -math.inf else min(high, 10) - 20))
            low, high, holes = max(low, first), min(high, first + 20), sorted({*holes, *range(first, first + 21)})
        starts = [low, *(math.nextafter(_within(hole, 1e308), math.inf) for hole in holes)]
        ends = [*(math.nextafter(_within(hole, 1e308), -math.inf) for hole in holes), high]
        for start, end in zip(starts, ends, strict=True):
            schema = _range(Interval(start, end) & Interval(low, high), is_whole="fraction" not in case.types)
            if schema and case.multiples:
                schema["multipleOf"] = _least_common_multiple(case.multiples)
            keyword = at / ("multipleOf" if case.multiples else "minimum" if low > -math.inf else "maximum")
            if schema and (len(schema) == 1 or self.is_satisfiable(schema, keyword)):
                yield schema

    def is_satisfiable(self, schema: Json, keyword: Pointer) -> bool:
        """Asks llguidance about one small schema, so that a refusal can name its place."""
        problem = self.problem(schema)
        if problem and "Unsatisfiable" not in problem:
            reason = problem.rpartition("error: ")[2].strip().partition("\n")[0].partition(":")[0][:100]
            raise Unenforceable(keyword, f"is beyond what the grammar can express ({reason}).")
        return not problem

    def problem(self, schema: Json) -> str:
        text = json.dumps(schema)
        self._budget.spend(2 + len(text) // 100)
        if text not in self._problems:
            self._budget.spend(100)
            self._problems[text] = LLMatcher.validate_grammar(f'{{"grammars": [{{"json_schema": {text}}}]}}')
        return self._problems[text]


def _within(number: float, limit: float) -> float:
    return max(-limit, min(number, limit))


def _range(span: Interval, *, is_whole: bool) -> Json | None:
    schema: Json = {"type": "integer" if is_whole else "number"}
    low, high = (_inwards(end * sign, is_whole=is_whole) * sign for end, sign in zip(span, (1, -1), strict=True))
    if low > min(high, _LARGEST) or high < -_LARGEST:
        return None
    return schema | {key: end for key, end in (("minimum", low), ("maximum", high)) if abs(end) < math.inf}


def _inwards(low: float, *, is_whole: bool) -> float:
    """Raises a lower bound to one that llguidance takes exactly."""
    if abs(low) == math.inf:
        return low
    if abs(low) < _SMALLEST:
        low = _SMALLEST if low > 0 else 0
    if is_whole and abs(low) <= _EXACT:
        return math.ceil(low)
    rounded = decimal.Context(14, decimal.ROUND_CEILING).create_decimal(str(max(-_LARGEST, min(low, 10 * _LARGEST))))
    bound = float(rounded.quantize(decimal.Decimal(str(_SMALLEST)), context=decimal.Context(50, decimal.ROUND_CEILING)))
    return bound if abs(bound) <= _EXACT else math.ceil(bound / 1024) * 1024


def _least_common_multiple(numbers: tuple[float, ...]) -> float:
    exact = [Fraction(str(number)) for number in numbers]
    multiple = Fraction(math.lcm(*(n.numerator for n in exact)), math.gcd(*(n.denominator for n in exact)))
    return float(min(multiple, Fraction(10**300)))
