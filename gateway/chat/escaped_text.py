"""Holds a JSON string to a grammar that was written for the text itself, which has no escapes.

Each token that may stand in a string is matched as its twin: the token that spells what it stands for.
"""

import re

import numpy as np
from numpy.typing import NDArray

from tenure.gateway.text.vocabulary import Vocabulary

_ESCAPES = {b'\\"': b'"', b"\\\\": b"\\", b"\\n": b"\n", b"\\r": b"\r", b"\\t": b"\t"}
_ESCAPE = re.compile(rb'\\["\\nrt]')
_FRAGMENT = re.compile(rb'((?:[^"\\\x00-\x1f\x7f]|\\["\\nrt])*)(\\?)')  # it may end in half of an escape


class Twins:
    """For the tokens that follow whole characters, or for those that follow half of an escape."""

    def __init__(self, vocabulary: Vocabulary, *, after_backslash: bool) -> None:
        tokens = [token for token in range(len(vocabulary)) if not vocabulary.is_control(token)]
        spelled = {vocabulary.spelling(token): token for token in tokens}
        # For each token, what the matcher is given, and whether half of an escape is left.
        self.moves: dict[int, tuple[list[int], bool]] = {}
        conditions: list[tuple[int, int]] = []  # a token is allowed if any twin of it is
        for token in tokens:
            spelling = vocabulary.spelling(token)
            if not (spelling and (match := _FRAGMENT.fullmatch(b"\\" * after_backslash + spelling))):
                continue
            text = _ESCAPE.sub(lambda escape: _ESCAPES[escape[0]], match[1])
            if not text or text in spelled:
                self.moves[token] = [spelled[text]] if text else [], bool(match[2])
                twins = [text + end for end in _ESCAPES.values()] if match[2] else [text]
                conditions += [(token, spelled[twin]) for twin in twins if twin in spelled]
        self._tokens, self._twins = np.array(conditions).T

    def allowed(self, mask: bytes) -> NDArray[np.uint8]:
        """Turns the matcher's bitmask into one for the string."""
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
        allowed = np.zeros_like(bits)
        allowed[self._tokens[bits[self._twins] == 1]] = 1
        return np.packbits(allowed, bitorder="little")
