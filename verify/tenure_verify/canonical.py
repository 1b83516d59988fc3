"""The one form of a JSON body that its digest is taken of, however its keys are ordered and spaced.

It is RFC 8785, after two changes. A number too large to be exact in JavaScript becomes a string, so that a seed keeps
all of its digits. A response loses its null members, because SDKs add some when they write it out.
"""

import hmac
from collections.abc import Iterable
from typing import Any

import msgspec
import rfc8785

DIGEST_BYTES = 16

_EXACT_BELOW = 2**53
_TOOL_ARGUMENTS = "input"  # under this key of Anthropic's responses, a null is a value that the model wrote


def canonical_request(body: object) -> bytes:
    return msgspec.json.encode(_prepared(body, True))


def canonical_event(event: object) -> bytes:
    """A response that is not streamed counts as one event."""
    return msgspec.json.encode(_prepared(event, False))


def _prepared(value: Any, keep_nulls: bool) -> object:
    """Sorts and formats as RFC 8785 says. Its library would take five times as long for each token of a stream."""
    kind = type(value)
    if kind is dict:
        return {
            key: _prepared(value[key], keep_nulls or key == _TOOL_ARGUMENTS)
            for key in sorted(value, key=lambda key: key.encode("utf-16-be"))
            if keep_nulls or value[key] is not None
        }
    if kind is list:
        # Nearly all of a vector's numbers are in this range, in which msgspec writes them as RFC 8785 does.
        return [x if type(x) is float and 1e-4 < abs(x) < 1 else _prepared(x, keep_nulls) for x in value]
    if kind is int or kind is float:
        if not abs(value) < _EXACT_BELOW:
            return str(value) if kind is int else f"{value:.0f}"
        if kind is float:
            return msgspec.Raw(rfc8785.dumps(value))
    return value


class LinesDigest:
    """HMAC-SHA256 of some canonical forms, each followed by a line feed, cut to `DIGEST_BYTES`."""

    def __init__(self, salt: bytes, lines: Iterable[bytes] = ()) -> None:
        self._state = hmac.new(salt, digestmod="sha256")
        for line in lines:
            self.add(line)

    def add(self, line: bytes) -> None:
        self._state.update(line + b"\n")

    def value(self) -> bytes:
        return self._state.digest()[:DIGEST_BYTES]
