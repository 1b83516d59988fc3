"""Parses the regular expressions of JSON Schema, and writes them in llguidance's dialect.

JavaScript, Python, Go and Java disagree about what `\\d`, `\\w`, `\\s`, `.` and `$` match. So an expression has a
narrow reading, which all accept, and a wide one, which covers all. What must not match is read widely.

The parser of Python's `re` is private, and refuses forms that zod writes, such as `\\p{L}`.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

Ranges = tuple[tuple[int, int], ...]  # of code points, in order, with both ends included
Regex: TypeAlias = "Characters | Sequence | Alternation | Repeat | LookAhead | LookBehind"

LAST_CODE_POINT = 0x10FFFF
_MAX_NESTING = 50
_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d{1,9})(,(\d{1,9})?)?\})\??")
_GROUP = re.compile(r"\((?:\?(<?[=!]|:|P?<\w+>)|(?!\?))")
_ESCAPE = re.compile(
    r"\\(?:[pP]\{[\w=]+\}|xH{2}|uH{4}|[ux]\{(?:10H{4}|H{1,5})\}|.)".replace("H", "[0-9a-fA-F]"), re.DOTALL
)
OPPOSITES = re.compile("|".join(rf"\\{c}\\{c.swapcase()}" for c in "dDwWsS"))  # a class of these has every character
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_OTHER_SPACES = "\v\x1c\x1d\x1e\x1f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_OTHER_SPACES += "".join(map(chr, range(0x2000, 0x200B)))
_NEWER_SCRIPTS = (0x10000, 0x1EFFF), (0x1FBF0, 0x1FBF9)  # each version of Unicode adds digits here


class RegexError(Exception):
    """The message completes a sentence whose subject is the pattern."""


class OtherDialect(RegexError):
    """The expression is not JavaScript's, but it may be Rust's."""


@dataclass(frozen=True)
class Characters:
    ranges: Ranges
    properties: str = ""  # such as `\p{L}`, which only llguidance can look up
    negated: bool = False  # it is set only along with properties


@dataclass(frozen=True)
class Sequence:
    parts: tuple[Regex, ...]


@dataclass(frozen=True)
class Alternation:
    options: tuple[Regex, ...]


@dataclass(frozen=True)
class Repeat:
    body: Regex
    least: int
    most: int | None


@dataclass(frozen=True)
class LookAhead:
    body: Regex
    negated: bool


@dataclass(frozen=True)
class LookBehind:
    body: Characters
    negated: bool


ANY = Characters(((0, LAST_CODE_POINT),))
ANY_TEXT = Repeat(ANY, 0, None)
START, END = LookBehind(ANY, negated=True), LookAhead(ANY, negated=True)
_WORD = ((48, 57), (65, 90), (95, 95), (97, 122))


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = result[-1][0], max(result[-1][1], high)
        else:
            result.append((low, high))
    return tuple(result)


def _inverted(ranges: Ranges) -> Ranges:
    gaps = zip([-1, *(high for _, high in ranges)], [*(low for low, _ in ranges), LAST_CODE_POINT + 1], strict=True)
    return tuple((before + 1, after - 1) for before, after in gaps if after - before > 1)


def _each(characters: Iterable[str]) -> Ranges:
    return merged((ord(character), ord(character)) for character in characters)


@functools.cache
def _class(letter: str, wide: bool) -> Ranges:
    if letter.isupper():
        return _inverted(_class(letter.lower(), not wide))
    if letter == "s":
        return _each(" \t\n\r\f" + _OTHER_SPACES * wide)
    if letter == "w":
        return (*_WORD, (0xAA, LAST_CODE_POINT)) if wide else _WORD
    return _each(filter(str.isdecimal, map(chr, range(0x10000 if wide else 0x80)))) + _NEWER_SCRIPTS * wide


class Parser:
    def __init__(self, text: str, *, wide: bool) -> None:
        self._text, self._at, self._wide = text, 0, wide

    def parse(self) -> Regex:
        regex = self._alternation(0)
        if self._at < len(self._text):
            raise RegexError("has a `)` that closes nothing")
        return regex

    def _take(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _match(self, expression: re.Pattern[str]) -> re.Match[str] | None:
        if found := expression.match(self._text, self._at):
            self._at = found.end()
        return found

    def _alternation(self, depth: int) -> Regex:
        options = [self._sequence(depth)]
        while self._take("|"):
            options.append(self._sequence(depth))
        return Alternation(tuple(options)) if options[1:] else options[0]

    def _sequence(self, depth: int) -> Regex:
        parts: list[Regex] = []
        while self._text[self._at : self._at + 1] not in ("", "|", ")"):
            part = self._atom(depth)
            if found := self._match(_QUANTIFIER):
                sign, least, comma, most = found.groups()
                if sign:
                    part = Repeat(part, int(sign == "+"), 1 if sign == "?" else None)
                elif most and int(most) < int(least):
                    raise RegexError("has a repetition whose bounds are out of order")
                else:
                    part = Repeat(part, int(least), int(most) if most else None if comma else int(least))
            parts += part.parts if isinstance(part, Sequence) else [part]
        return parts[0] if len(parts) == 1 else Sequence(tuple(parts))

    def _atom(self, depth: int) -> Regex:
        if group := self._match(_GROUP):
            return self._group(group[1] or ":", depth + 1)
        if self._take("^") or self._take(r"\A"):
            return START
        if self._take("$") or self._take(r"\Z") or self._take(r"\z"):
            return Sequence((Repeat(Characters(_each("\n")), 0, 1), END)) if self._wide else END
        if (edge := self._take(r"\b")) or self._take(r"\B"):
            word = {negated: Characters(_class("w", self._wide != negated)) for negated in (False, True)}
            sides = ((LookBehind(word[no], no), LookAhead(word[no != edge], no != edge)) for no in word)
            return Alternation(tuple(map(Sequence, sides)))
        if self._take("."):
            return Characters(_inverted(_each("\n" if self._wide else "\n\r\x85\u2028\u2029")))
        if self._take("["):
            return self._bracketed()
        if self._text.startswith(("(", "*", "+", "?", "{,"), self._at):
            raise OtherDialect(f"has syntax at character {self._at + 1} that is not supported")
        return self._character(self._wide)

    def _group(self, kind: str, depth: int) -> Regex:
        if depth > _MAX_NESTING:
            raise RegexError(f"nests more than {_MAX_NESTING} groups")
        negated = kind.endswith("!")
        self._wide ^= negated
        body = self._alternation(depth)
        self._wide ^= negated
        if not self._take(")"):
            raise RegexError("has a `(` that is never closed")
        if kind in ("<=", "<!"):
            if not isinstance(body, Characters):
                raise RegexError("looks behind by more than one character")
            return LookBehind(body, negated)
        return LookAhead(body, negated) if kind in ("=", "!") else body

    def _bracketed(self) -> Characters:
        negated, ranges, properties = self._take("^"), list[tuple[int, int]](), list[str]()
        while not self._take("]"):
            if self._at == len(self._text) or re.match(r"\[:\w+:\]", self._text[self._at : self._at + 12]):
                raise OtherDialect("has a `[` that is never closed, or a POSIX class")
            members = [ANY if self._match(OPPOSITES) else self._character(self._wide != negated)]
            if self._text[self._at + 1 : self._at + 2] not in ("", "]") and self._take("-"):
                members += Characters(_each("-")), self._character(self._wide != negated)
                match members[0].ranges, members[2].ranges:
                    case [(low, first)], [(high, last)] if low == first and high == last:
                        if low > high:
                            raise RegexError("has a range of characters that is out of order")
                        members = [Characters(((low, high),))]
            ranges += (span for member in members for span in member.ranges)
            properties += (member.properties for member in members)
        if any(properties):
            return Characters(merged(ranges), "".join(properties), negated)
        return Characters(_inverted(merged(ranges)) if negated else merged(ranges))

    def _character(self, wide: bool) -> Characters:
        if not (escape := self._match(_ESCAPE)):
            self._at += 1
            return Characters(_each(self._text[self._at - 1]))
        letter, digits = escape[0][1], escape[0][2:].strip("{}")
        if digits:
            return Characters((), escape[0]) if letter in "pP" else Characters(_each(chr(int(digits, 16))))
        if letter in "dDwWsS":
            return Characters(_class(letter, wide))
        if letter in "123456789k":
            raise RegexError("has a back-reference")
        if letter in "acpPux":
            raise OtherDialect(f"has an escape, `\\{letter}`, that is not supported")
        return Characters(_each(_CONTROLS.get(letter, letter)))


def written(regex: Regex) -> str:
    """Raises RegexError for an anchor or a look-around, which llguidance takes only at the ends, or not at all."""
    match regex:
        case Characters(((low, high),), "") if low == high and not 0xD800 <= low <= 0xDFFF:
            return _written_character(low)
        case Characters(ranges, properties, negated):
            valid = _inverted(merged([*_inverted(ranges), (0xD800, 0xDFFF)]))  # surrogates are not characters
            spans = ("-".join(map(_written_character, dict.fromkeys(span))) for span in valid)
            return f"[{'^' * negated}{''.join(spans)}{properties}]" if valid or properties else r"[^\s\S]"
        case Sequence(parts):
            return "".join(map(written, parts))
        case Alternation(options):
            return f"(?:{'|'.join(map(written, options))})"
        case Repeat(body, least, most):
            return f"(?:{written(body)}){{{least},{'' if most is None else most}}}"
    raise RegexError("looks around")


def _written_character(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:X}}}"
