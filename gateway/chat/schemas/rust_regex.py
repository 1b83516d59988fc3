"""Gives an expression in Rust's dialect, which is llguidance's own, the narrow reading that `regex` describes."""

import functools
import re

from tenure.gateway.chat.schemas import regex as rx

_FLAGS = r"\(\?(?P<on>[a-zA-Z]*+)-?(?P<off>[a-zA-Z]*+)[:)]"
_TOKEN = re.compile(rf"{rx.OPPOSITES.pattern}|\\.|\[:\^?\w+:\]|\[\^?\]?|{_FLAGS}|--|.", re.DOTALL)


def narrowed(expression: str, *, with_dot: bool = True) -> str:
    """Spells out `\\d`, `\\w`, `\\s`, their opposites and `.`. The rest stays, for llguidance to take or refuse."""
    pieces = list[str]()
    excluding = list[bool]()  # for each open class, whether the members at this point must not match
    dot_is_all = [False]  # for each open group, whether the flag `s` is set
    for found in _TOKEN.finditer(expression):
        token = found[0]
        if token[:2].lower() in (r"\d", r"\w", r"\s"):
            # The flag `i` would add letters such as the Kelvin sign, and it can be turned off only outside a class.
            token = _spelled(f"[{token}]", excluding[-1]) if excluding else f"(?-i:{_spelled(token, False)})"
        elif token.startswith("[") and not token.startswith("[:"):
            excluding.append(any(excluding[-1:]) != ("^" in token))
        elif excluding:
            excluding[-1] ^= token == "--"
            if token == "]":
                excluding.pop()
        elif token.startswith("("):
            is_set = "s" in (found["on"] or "") or (dot_is_all[-1] and "s" not in (found["off"] or ""))
            if token.endswith(")"):  # flags that open no group hold to the end of the present one
                dot_is_all.pop()
            dot_is_all.append(is_set)
        elif token == ")" and dot_is_all[1:]:
            dot_is_all.pop()
        elif token == "." and with_dot and not dot_is_all[-1]:
            token = _spelled(token, False)
        pieces.append(token)
    return "".join(pieces)


@functools.cache
def _spelled(shorthand: str, wide: bool) -> str:
    return rx.written(rx.Parser(shorthand, wide=wide).parse())
