"""Reads a value as models write JSON, and gives it as valid JSON, piece by piece.

It forgives line breaks and stray backslashes in strings, trailing commas, and Python's quotes, constants and tuples.
"""

import json
import math
import re
from contextlib import suppress

from tenure.gateway.chat.formats.description import dumps
from tenure.gateway.chat.formats.value_types import type_of
from tenure.gateway.chat.parsing.cursor import End, Malformed, Sink, TextCursor, Wait, finished, run_without

QUOTES = '"', "'"

_UNESCAPED = {quote: run_without((quote, "\\")) for quote in QUOTES}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MOST_DEPTH = 100


def value(text: TextCursor, out: Sink, depth: int = 0) -> Wait[None]:
    first = yield from text.skip_space()
    if first in QUOTES:
        out('"')
        yield from string(text, lambda piece: out(escaped(piece)))
        out('"')
    elif first in ("{", "[", "(") and depth < _MOST_DEPTH:
        text.at += 1
        brackets, separator = "{}" if first == "{" else "[]", ""
        out(brackets[0])
        while (yield from has_more(text, ")" if first == "(" else brackets[1], is_first=not separator)):
            out(f"{separator}{dumps((yield from key(text)))}: " if first == "{" else separator)
            yield from value(text, out, depth + 1)
            separator = ", "
        out(brackets[1])
    else:
        word = yield from text.run(_WORD)
        if word not in _CONSTANTS and not (_NUMBER.fullmatch(word) and math.isfinite(float(word))):
            raise Malformed
        out(_CONSTANTS.get(word, word))


def whole_value(text: TextCursor) -> Wait[str]:
    pieces: list[str] = []
    yield from value(text, pieces.append)
    return "".join(pieces)


def string(text: TextCursor, out: Sink) -> Wait[None]:
    """The sink is given the string's own characters."""
    yield from text.skip_space()
    if not (quote := (yield from text.take(*QUOTES))):
        raise Malformed
    while True:
        yield from text.run(_UNESCAPED[quote], out)
        if (yield from text.character()) == quote:
            return
        out((yield from _escape(text, quote)))


def whole_string(text: TextCursor) -> Wait[str]:
    pieces: list[str] = []
    yield from string(text, pieces.append)
    return "".join(pieces)


def key(text: TextCursor) -> Wait[str]:
    name = yield from whole_string(text)
    if not (yield from text.take_spaced(":")):
        raise Malformed
    return name


def has_more(text: TextCursor, closing: str, *, is_first: bool) -> Wait[bool]:
    """Moves to a container's next member, or past its end."""
    is_separated = is_first or (yield from text.take_spaced(","))
    if (yield from text.take_spaced(closing)):
        return False
    if not is_separated:
        raise Malformed
    return True


def escaped(piece: str) -> str:
    return dumps(piece)[1:-1]


def typed(written: str, types: set[str]) -> str:
    """As JSON, the value that a text stands for if that is of one of the types, or else the text itself."""
    text = TextCursor(written, End.TURN)
    if types != {"string"} and ("array" in types or not written.lstrip().startswith("(")):
        with suppress(Malformed):
            literal = finished(whole_value(text))
            kind = type_of(json.loads(literal))
            is_wanted = kind in types or not types or (kind == "number" and types == {"integer"})
            if is_wanted and kind != "string" and finished(text.ends_turn()):
                return literal
    return dumps(written)


def _escape(text: TextCursor, quote: str) -> Wait[str]:
    """What follows a backslash. If that means nothing, as in a regular expression, the backslash stays."""
    if not (letter := (yield from text.peek())):
        raise Malformed
    if letter in _ESCAPES:
        text.at += 1
        return _ESCAPES[letter]
    digits = {"u": 4, "x": 2, "U": 8}.get(letter) if letter == "u" or quote == "'" else None
    if digits is None or (code := (yield from _code(text, letter, digits))) is None:
        return "\\"
    if 0xD800 <= code < 0xDC00:
        after_first = text.at
        if 0xDC00 <= (low := (yield from _code(text, "\\u", 4)) or 0) < 0xE000:
            return chr(0x10000 + (code - 0xD800) * 0x400 + low - 0xDC00)
        text.at = after_first
    return "\ufffd" if 0xD800 <= code < 0xE000 or code > 0x10FFFF else chr(code)


def _code(text: TextCursor, prefix: str, digits: int) -> Wait[int | None]:
    """Takes the prefix and a hexadecimal number, or nothing."""
    start = text.at
    if (yield from text.take(prefix)):
        for _ in range(digits):
            if not (yield from text.take(*"0123456789abcdefABCDEF")):
                break
        else:
            return int(text.data[text.at - digits : text.at], 16)
    text.at = start
    return None
