"""Follows Markdown's code fences and spans, in which a model shows a call and does not make it."""

import re

from tenure.gateway.chat.parsing.cursor import Sink, TextCursor, Wait, run_without

_RUNS = {mark: re.compile(f"{mark}*") for mark in "`~"}
_OTHERS = {mark: run_without(mark) for mark in "`~"}
_LANGUAGE = re.compile(r"[\w+#-]*")
_LONGEST_INDENT = 40


class Markdown:
    MARKS = "`~\n"

    def __init__(self, text: TextCursor, say: Sink) -> None:
        self._text, self._say = text, say
        self._span = ""  # the backticks that opened it

    @property
    def is_in_span(self) -> bool:
        return bool(self._span)

    def read(self) -> Wait[None]:
        """Begins at one of the marks. If that opens a fence, it reads to the fence's end."""
        text = self._text
        if (yield from text.take("\n")):
            self._say("\n")
            self._span = ""
            return
        is_fence = self._begins_line()
        run = yield from text.run(_RUNS[text.data[text.at]], self._say)
        if len(run) >= 3 and run[0] == "`" and not is_fence and run != self._span:  # as in "Like this: ```json"
            yield from text.run(_LANGUAGE, self._say)
            is_fence = (yield from text.peek()) == "\n"
        if len(run) >= 3 and is_fence:
            yield from self._fenced(run)
        elif run[0] == "`":
            self._span = "" if run == self._span else self._span or run

    def _fenced(self, fence: str) -> Wait[None]:
        text, is_first_line = self._text, True
        while True:
            is_first_line &= "\n" not in (yield from text.run(_OTHERS[fence[0]], self._say))
            begins_line = self._begins_line()
            run = yield from text.run(_RUNS[fence[0]], self._say)
            following = yield from text.peek()
            is_closing = is_first_line or (not following.isalnum() if begins_line else following == "\n")
            if not following or (len(run) >= len(fence) and is_closing):
                return

    def _begins_line(self) -> bool:
        before = self._text.data[max(0, self._text.at - _LONGEST_INDENT) : self._text.at]
        return not before.rpartition("\n")[2].strip()
