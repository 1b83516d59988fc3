"""Reads a model's answer or its thinking, and finds the places in it where calls begin.

Whatever does not turn out to be a complete call of an offered tool is returned as it was written.
"""

import re
import secrets
from collections.abc import Container
from typing import Literal, NamedTuple

from tenure.gateway.chat.parsing.attempt import Attempt, NoCall
from tenure.gateway.chat.parsing.calls import CallReader
from tenure.gateway.chat.parsing.cursor import End, Malformed, TextCursor, Wait, run_without
from tenure.gateway.chat.parsing.markdown import Markdown
from tenure.gateway.chat.parsing.style import Style

LONG_CALL = 256  # in characters. A shorter call is held back until it is complete.

_ANYTHING = re.compile(".*", re.DOTALL)
_WORD = re.compile(r"[\w-]*")


class OutputPart(NamedTuple):
    """Text and thinking come in any number of parts. So does a long call in a stream, and its parts share an id."""

    kind: Literal["thinking", "text", "call"]
    text: str  # of a call, its arguments
    name: str = ""
    id: str = ""
    status: Literal["in_progress", "completed", "incomplete"] = "completed"


class Prose:
    def __init__(self, style: Style, kind: Literal["thinking", "text"], streamed: Container[str] = ()) -> None:
        """`streamed` are the tools whose long calls are returned as they are written."""
        self.text = TextCursor()
        self.attempt: Attempt | None = None
        self._style, self._form, self._kind, self._streamed = style, style.form, kind, streamed
        self._reader = CallReader(self.text, style)
        self._markdown = Markdown(self.text, self._say)
        self._parts: list[OutputPart] = []
        self._calls = 0
        self._space: str | None = ""  # held back, since whitespace beside a call is dropped. None just after a call.
        self._trial: list[OutputPart] | None = None  # the parts that stand only if the turn ends with them
        self._steps = self._read()

    def add(self, text: str, end: End | None) -> list[OutputPart]:
        self.text.data += text
        self.text.end = end
        next(self._steps, None)
        if (call := self.attempt) and self._may_stream(call):
            self._return(call, "in_progress")
        parts, self._parts = self._parts, []
        return parts

    def _read(self) -> Wait[None]:
        style, form, text = self._style, self._form, self.text
        is_answer = self._kind == "text"
        if is_answer:
            yield from text.skip_space()
            self._say(text.data[: text.at])
            forced_starts = form.openings or map(form.json_start, style.tools)
            if (yield from text.sees(*forced_starts if style.constrained else form.bare_starts)):
                yield from self._run_of_calls(is_expected=True)
        if style.tools and form.openings and not style.constrained:
            yield from self._text_and_calls()
        yield from text.run(_ANYTHING, self._say)
        if is_answer and self._space:
            self._parts.append(OutputPart("text", self._space))

    def _text_and_calls(self) -> Wait[None]:
        text, plain = self.text, self._plain_text()
        while True:
            yield from text.run(plain, self._say)
            if not (first := (yield from text.peek())):
                return
            if first in Markdown.MARKS:
                yield from self._markdown.read()
                continue
            is_shown = self._markdown.is_in_span
            if (is_shown and self._style.enforced) or not (yield from self._may_begin_call(first)):
                self._say((yield from text.character()))
            elif is_shown or self._kind == "thinking":
                yield from self._calls_that_end_the_turn()
            else:
                yield from self._run_of_calls(is_expected=False)

    def _plain_text(self) -> re.Pattern[str]:
        """Text in which no call can begin. If the opening tag is left out, a call begins with a brace or its name."""
        form = self._form
        marks = re.escape(Markdown.MARKS + "".join(tag[0] for tag in form.openings) + "{" * bool(form.after))
        has_bare_names = form.after and form.after_name is not None and not self._style.enforced
        starts = form.name_prefixes[:1] or self._style.tools
        initials = re.escape("".join({start[0] for start in starts})) if has_bare_names else ""
        return re.compile(rf"(?:[^{marks}{initials}]+|(?<=[\w-])[^{marks}])*+")

    def _may_begin_call(self, first: str) -> Wait[bool]:
        text, here = self.text, self.text.at
        self.attempt = Attempt(here)
        may = first == "{" or bool((yield from text.sees(*self._form.openings, *self._form.name_prefixes[:1])))
        if not may and (yield from text.run(_WORD)) in self._style.tools:
            may = yield from self._reader.tags.sees_end_of_name()
        text.at, self.attempt = here, self.attempt if may else None
        return may

    def _calls_that_end_the_turn(self) -> Wait[None]:
        """In thinking or after a lone backtick, a call is only mused about or shown, unless nothing follows it."""
        text, start, before = self.text, self.text.at, (self._space, self._calls)
        trial = self._trial = []
        yield from self._run_of_calls(is_expected=False)
        while self._space is None and (yield from self._reader.tags.sees_opening()):
            yield from self._run_of_calls(is_expected=False)
        stands = self._space is None and (yield from text.ends_turn())
        self._trial = None
        if stands:
            self._parts += trial
        else:
            self._space, self._calls = before
            self._say(text.data[start : text.at])

    def _run_of_calls(self, *, is_expected: bool) -> Wait[None]:
        """One call, or several that share their tags or are only separated."""
        text, start = self.text, self.text.at
        call = self.attempt = self.attempt or Attempt(start)
        call.has_opening = yield from self._reader.tags.opening()
        call.is_expected = is_expected or call.has_opening
        if call.is_expected:
            yield from text.take_spaced("[")
        while True:
            if not call.has_opening:
                yield from text.skip_space()
                call = self.attempt = Attempt(text.at, is_expected=call.is_expected)
            try:
                yield from self._reader.read(call)
            except Malformed as error:
                self._keep_as_text(call, start)
                if call.is_expected and not isinstance(error, NoCall):
                    yield from self._rest_of_broken_call()
                return
            if self._may_return(call):
                call.add("}")
                self._return(call, "completed")
                self._calls, self.attempt = self._calls + 1, None
            else:
                self._keep_as_text(call, start)
            start = text.at
            if not (yield from self._another_follows(call)):
                return
            call = Attempt(text.at, is_expected=True)
            if (yield from text.take(self._form.listing_comma)):
                call.has_opening, self.attempt = True, call
                if self._space is None and (yield from text.skip_space()) == "]":  # the comma was a trailing one
                    self.attempt = None
                    yield from text.take_layout(self._form.after_all)
                    return

    def _another_follows(self, call: Attempt) -> Wait[bool]:
        """If not, it takes what closes the run of calls. That is text only if the last call was."""
        text, form, here = self.text, self._form, self.text.at
        is_closed = form.after and text.data.endswith(form.after[-1], 0, here)
        if call.is_object and not is_closed:
            yield from text.take_spaced(",", ";")
            if (yield from text.skip_space()) == "{":
                return True
            if (yield from text.ends_turn()) and self._space is None:
                return False
        elif form.listing_comma and (yield from text.skip_space()) == form.listing_comma:
            return True
        text.at = here
        if self._space is None:
            yield from text.take_layout(["]"] * (call.is_object and not is_closed) + [*form.after_all])
        return False

    def _rest_of_broken_call(self) -> Wait[None]:
        """Its strings may quote another call, so none can begin until a tag stands outside them."""
        text, in_string = self.text, False
        tags, quote = (*self._form.openings, *self._form.after[-1:]), self._form.quote or '"'
        escapes = () if self._form.quote else ('\\"', "\\\\")
        plain = run_without([quote[0], "\\", *(tag[0] for tag in tags)])
        while True:
            yield from text.run(plain, self._say)
            if not (first := (yield from text.peek())) or (not in_string and (yield from text.sees(*tags))):
                return
            self._say(taken := (yield from text.take(*escapes, quote, first)))
            in_string ^= taken == quote

    def _may_return(self, call: Attempt) -> bool:
        return call.is_offered and not (self._style.one_call and self._calls)

    def _may_stream(self, call: Attempt) -> bool:
        is_long = len(self.text.data) - call.start >= LONG_CALL and bool(call.keys and call.pieces)
        is_certain = call.is_expected and self._trial is None and self._may_return(call)
        return is_long and is_certain and call.name in self._streamed

    def _return(self, call: Attempt, status: Literal["in_progress", "completed", "incomplete"]) -> None:
        call.id = call.id or f"call_{secrets.token_hex(12)}"
        self._emit(OutputPart("call", "".join(call.pieces), call.name or "", call.id, status))
        call.pieces.clear()
        if status == "completed":
            self._space = None

    def _keep_as_text(self, call: Attempt, start: int) -> None:
        if call.id:
            self._return(call, "incomplete")
        self.attempt = None
        self._say(self.text.data[start : self.text.at])

    def _say(self, text: str) -> None:
        text = text.lstrip() if self._space is None else self._space + text
        if content := text.rstrip():
            self._emit(OutputPart(self._kind, content))
        if text:
            self._space = text[len(content) :]

    def _emit(self, part: OutputPart) -> None:
        parts = self._parts if self._trial is None else self._trial
        parts.append(part)
