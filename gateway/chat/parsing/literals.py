"""Reads a value as models write JSON, and gives it as valid JSON, piece by piece.

It forgives line breaks and stray backslashes in strings, trailing commas, and Python's quotes, constants and tuples.
Among a format's `keywords`, keys need no quotes, and strings may be in the format's own.
"""

import json
import math
import re
from contextlib import suppress

from tenure.gateway.chat.formats.description import Keywords, dumps
from tenure.gateway.chat.formats.value_types import type_of
from tenure.gateway.chat.parsing.cursor import End, Malformed, Sink, TextCursor, Wait, finished, run_without

QUOTES = '"', "'"

_TRIPLE_QUOTES = tuple(3 * quote for quote in QUOTES)
_UNESCAPED = {quote: run_without((quote, "\\")) for quote in QUOTES}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = run_without('\n:=,(){}[]<"')
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MOST_DEPTH = 100


def value(text: TextCursor, out: Sink, keywords: Keywords | None = None, depth: int = 0) -> Wait[None]:
    first = yield from text.skip_space()
    if (yield from sees_string(text, keywords)):
        out('"')
        yield from string(text, lambda piece: out(escaped(piece)), keywords)
        out('"')
    elif first in ("{", "[", "(") and depth < _MOST_DEPTH:
        text.at += 1
        brackets, separator = "{}" if first == "{" else "[]", ""
        out(brackets[0])
        while (yield from has_more(text, ")" if first == "(" else brackets[1], is_first=not separator)):
            out(f"{separator}{dumps((yield from key(text, keywords)))}: " if first == "{" else separator)
            yield from value(text, out, keywords, depth + 1)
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


def sees_string(text: TextCursor, keywords: Keywords | None) -> Wait[str]:
    """The quote that comes next, or nothing."""
    yield from text.skip_space()
    own = () if not keywords else (keywords.quote,) if keywords.quote else _TRIPLE_QUOTES
    return (yield from text.sees(*own, *QUOTES))


def string(text: TextCursor, out: Sink, keywords: Keywords | None = None) -> Wait[None]:
    """The sink is given the string's own characters."""
    if not (quote := (yield from sees_string(text, keywords))):
        raise Malformed
    text.at += len(quote)
    plain = _UNESCAPED.get(quote[0]) or run_without(quote[0])
    while True:
        yield from text.run(plain, out)
        if not (yield from text.take(quote)):
            character = yield from text.character()
            out((yield from _escape(text, quote)) if character == "\\" else character)
        # Gemma's template and LFM2's do not escape their own quote inside a string.
        elif not keywords or quote == '"' or (yield from _ends_value(text)):
            return
        else:
            out(quote)


def _ends_value(text: TextCursor) -> Wait[bool]:
    here = text.at
    following = yield from text.skip_space()
    text.at = here
    return following in ",:=)]}"


def whole_string(text: TextCursor, keywords: Keywords | None = None) -> Wait[str]:
    pieces: list[str] = []
    yield from string(text, pieces.append, keywords)
    return "".join(pieces)


def key(text: TextCursor, keywords: Keywords | None = None, assignment: str = ":") -> Wait[str]:
    if keywords and not (yield from sees_string(text, keywords)):
        name = (yield from text.run(_BARE_KEY)).strip()
    else:
        name = yield from whole_string(text, keywords)
    if not (yield from text.take_spaced(assignment)):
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
            is_wanted |= (
                kind == "null" and "string" not in types
            )  # as models write an optional argument that has no value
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
