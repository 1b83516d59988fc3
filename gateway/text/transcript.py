"""Builds one choice's text from its tokens' bytes as they arrive, and looks for stop strings in it."""

import codecs
from collections.abc import Sequence


class Transcript:
    """Returns only final text. It holds back incomplete characters, and text that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        # For each stop string, the earliest offset at which it could still begin. These offsets only grow, so text that
        # has been ruled out is not searched again, however long it is held back.
        self._starts = [0] * len(self._stops)
        self.stopped: str | None = None  # the stop string that ended the text, if any
        self.length = 0  # characters decoded so far, released or not

    def add(self, spelling: bytes, *, last: bool) -> str:
        return self.release(self.decode(spelling, last=last), last=last)

    def decode(self, spelling: bytes, *, last: bool) -> str:
        return self._decoder.decode(spelling, last)

    def release(self, decoded: str, *, last: bool) -> str:
        """Takes the decoded text that stop strings apply to."""
        self.length += len(decoded)
        if not self._stops:
            return decoded
        text, self._held = self._held + decoded, ""
        released = self.length - len(text)
        searches = [(stop, max(0, start - released)) for stop, start in zip(self._stops, self._starts, strict=True)]

        # The stop that is complete first wins, so the result does not depend on where tokens divide.
        matches = [(start + len(stop), start) for stop, first in searches if (start := text.find(stop, first)) >= 0]
        if matches:
            end, start = min(matches)
            self.stopped = text[start:end]
            return text[:start]
        if last:
            return text
        self._starts = [released + possible_start(text, stop, first) for stop, first in searches]
        keep = min(self._starts) - released
        self._held = text[keep:]
        return text[:keep]


def possible_start(text: str, stop: str, first: int = 0) -> int:
    """Returns the lowest index, from `first` on, at which the rest of `text` is an incomplete start of `stop`.

    Returns `len(text)` if there is none.
    """
    start = text.find(stop[0], max(first, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
