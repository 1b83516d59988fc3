"""Refuses the strings and numbers whose token masks would cost llguidance's lexer too much.

That cost depends on the vocabulary and on the text so far, and no formula gives it. So whatever is not plainly cheap is
tried: the masks are computed at points along some random values, with less fuel than generation has.
"""

import functools
import itertools
import json
import random
from collections.abc import Iterator, Sequence
from fractions import Fraction

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tenure.gateway.chat.conversation import Json
from tenure.gateway.chat.schemas.definitions import Definition
from tenure.gateway.chat.schemas.limits import MAX_FORCED_BYTES, STRICT_TRIAL_LIMITS, TRIAL_LIMITS
from tenure.gateway.chat.schemas.patterns import Patterns, nests_counts
from tenure.gateway.chat.schemas.refusals import Budget, Unenforceable
from tenure.gateway.chat.schemas.scalars import FORMAT_EXPRESSIONS

# Up to these figures, a value needs no trial.
_CHEAP_OPTIONS, _CHEAP_ENUM, _CHEAP_DIVISOR, _CHEAP_MIN_LENGTH = 16, 2000, 100, 100
_CHEAP_STEPS = 3000  # to build the whole automaton of its patterns
_CHEAP_STEPS_WITH_LENGTH = 400  # the lexer then needs the automaton again for each count of characters

_FEW_WALKS, _WALKS, _MANY_WALKS = 2, 8, 16
_NUMBER_STRIDES = 0, 1, 2, 5, 12  # the bytes before each mask of a walk
_STRIDES = (*_NUMBER_STRIDES, 30, 70, 180, 400)
_PLAIN_BYTES = bytes(range(32, 127)).replace(b'"', b"")


class Lexer:
    """For one request. Without a tokenizer, the trials see only single bytes, and so refuse less."""

    def __init__(self, tokenizer: LLTokenizer | None, patterns: Patterns, budget: Budget) -> None:
        self._tokenizer, self._patterns, self._budget = tokenizer, patterns, budget
        self._passed: set[str] = set()
        self._starts: dict[str, tuple[int, bool]] = {}

    def check_values(self, options: list[Json], owners: Sequence[Definition]) -> None:
        """The lexer follows all of these scalars at once."""
        if not self._is_affordable(options):
            owner = max(owners, key=lambda owner: any("allOf" in option for option in owner.usable))
            place = owner.place("pattern", "multipleOf", "format", "enum", "maxLength", "minLength")
            raise Unenforceable(place, _too_costly(len(options)))

    def check_names(self, patterns: list[str], owners: Sequence[Definition]) -> None:
        if not self._is_affordable([{"type": "string", "allOf": [{"pattern": pattern}]} for pattern in patterns]):
            owner = max(owners, key=lambda owner: any("patternProperties" in option for option in owner.usable))
            raise Unenforceable(owner.place("patternProperties", "propertyNames"), _too_costly(len(patterns)))

    def forced_start(self, option: Json) -> tuple[int, bool]:
        """How many bytes all values of this scalar begin with, and whether those are its only value."""
        if (source := _source([option])) not in self._starts:
            self._budget.spend(100)
            matcher = LLMatcher(self._bytes, source, log_level=0, limits=TRIAL_LIMITS)
            forced = matcher.compute_ff_bytes()
            matcher.consume_tokens(list(forced[:MAX_FORCED_BYTES]))
            self._starts[source] = len(forced), matcher.is_stopped()
        return self._starts[source]

    @functools.cached_property
    def _bytes(self) -> LLTokenizer:
        return LLTokenizer("byte")

    def _is_affordable(self, options: list[Json]) -> bool:
        if len(options) <= _CHEAP_OPTIONS and all(map(_is_plain, options)):
            return True
        distinct = list({json.dumps(option): option for option in options}.values())
        self._budget.spend(len(source := _source(distinct)) // 100)
        if distinct[1:] and not all(self._is_affordable([option]) for option in distinct):  # a walk takes only one
            return False
        if source in self._passed or self._is_cheap(distinct) or self._passes_trial(distinct):
            self._passed.add(source)
            return True
        return False

    def _is_cheap(self, options: list[Json]) -> bool:
        if sum(len(option.get("enum", ())) for option in options) > _CHEAP_ENUM:
            return False
        if sum("enum" not in option for option in options) > _CHEAP_OPTIONS:
            return False
        if any(Fraction(str(option.get("multipleOf", 1))).numerator > _CHEAP_DIVISOR for option in options):
            return False
        parts = [part for option in options for part in option.get("allOf", ())]
        texts = _expressions(options)
        if not texts or (len(parts) == 1 and texts[0] in FORMAT_EXPRESSIONS):
            return True
        if any("format" in part for part in parts) or any(o.get("minLength", 0) > _CHEAP_MIN_LENGTH for o in options):
            return False
        if any(option.keys() & {"minLength", "maxLength"} for option in options):
            return len(texts) == 1 and self._patterns.are_small(texts, _CHEAP_STEPS_WITH_LENGTH)
        return self._patterns.are_small(texts, _CHEAP_STEPS)

    def _passes_trial(self, options: list[Json]) -> bool:
        """The nearer a value comes to the limits, the more walks it takes to trust it."""
        source = _source(options)
        if any(map(nests_counts, _expressions(options))):  # their cost varies so much that they need the wider margin
            return self._survives(source, STRICT_TRIAL_LIMITS, _MANY_WALKS)
        return self._survives(source, STRICT_TRIAL_LIMITS, _FEW_WALKS) or self._survives(source, TRIAL_LIMITS, _WALKS)

    def _survives(self, source: str, limits: LLParserLimits, walks: int) -> bool:
        tokenizer = self._tokenizer or self._bytes
        by_bytes, by_tokens = (LLMatcher(t, source, log_level=0, limits=limits) for t in (self._bytes, tokenizer))
        for seed in range(walks):  # the copies share one lexer, so the limit on its states is for all walks together
            matcher, text = by_tokens.deep_copy(), self._random_bytes(writer := by_bytes.deep_copy(), seed)
            for stride in _STRIDES if '"string"' in source else _NUMBER_STRIDES:
                self._budget.spend(100)
                tokens = tokenizer.tokenize_bytes(bytes(itertools.islice(text, stride)))
                is_spelled = matcher.try_consume_tokens(tokens) == len(tokens)  # a vocabulary may lack some bytes
                matcher.compute_bitmask()
                if writer.is_error() or matcher.is_error() or len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
                    return False
                if writer.is_stopped() or not is_spelled:
                    break
        return True

    def _random_bytes(self, writer: LLMatcher, seed: int) -> Iterator[int]:
        """The longest value that chance finds. An odd seed gives runs of a byte, which are the most ambiguous."""
        chance, byte = random.Random(seed), ord('"')
        if writer.try_consume_tokens([byte]):  # a string, if it may be one
            yield byte
        while not writer.is_stopped():
            self._budget.spend(1)
            mask = int.from_bytes(writer.compute_bitmask(), "little")
            if not (seed % 2 and byte in _PLAIN_BYTES and mask >> byte & 1 and chance.random() < 0.9):
                allowed = [b for b in _PLAIN_BYTES if mask >> b & 1] or [b for b in range(255) if mask >> b & 1]
                if not allowed:
                    return
                byte = chance.choice(allowed)
            writer.consume_token(byte)
            yield byte


def _is_plain(option: Json) -> bool:
    return "allOf" not in option and "multipleOf" not in option and len(option.get("enum", ())) < 100


def _expressions(options: list[Json]) -> list[str]:
    return [part["pattern"] for option in options for part in option.get("allOf", ()) if "pattern" in part]


def _source(options: list[Json]) -> str:
    return json.dumps({"grammars": [{"json_schema": {"anyOf": options, "x-guidance": {"whitespace_flexible": False}}}]})


def _too_costly(options: int) -> str:
    rivals = f", together with the {options - 1} other forms that may stand there" if options > 1 else ""
    return f"needs too much work for each token{rivals}. Simplify it, or check the value yourself."
