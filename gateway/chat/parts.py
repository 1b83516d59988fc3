"""Tells a model's thinking, its answer and its tool calls apart, as the text arrives."""

import json
import secrets
from collections.abc import Collection, Iterable, Iterator
from typing import Literal, NamedTuple

from pydantic_core import from_json

from tenure.gateway.text.transcript import possible_start

CallForm = Literal["tagged", "bare"]  # <tool_call>{...}</tool_call>, as Qwen and Hermes; or all one {...}, as Llama 3

_State = Literal["start", "thinking", "answer start", "text", "tagged", "bare"]


class Part(NamedTuple):
    kind: Literal["thinking", "text", "call"]
    text: str  # of a call, its arguments. A call comes whole, and the others in any number of parts.
    name: str = ""
    id: str = ""


class Style(NamedTuple):
    tools: Collection[str] = ()
    form: CallForm = "tagged"
    reasons: bool = False
    thinking: bool = False  # the prompt has already opened it
    one_call: bool = False


class Splitter:
    def __init__(self, style: Style) -> None:
        self.calls = 0
        self._style = style
        self._state: _State = "thinking" if style.thinking else "start" if style.reasons else "answer start"
        self._held = ""
        self._after_part = False  # whitespace that only separates parts is dropped

    def add(self, text: str, *, last: bool) -> list[Part]:
        self._held += text
        parts: list[Part] = []
        while True:
            state = self._state
            parts += (part for part in self._step(last) if part.text)
            if self._state == state:
                return parts

    def _step(self, last: bool) -> Iterator[Part]:
        style, content = self._style, self._held.lstrip()
        match self._state:
            case "start" if content.startswith("<think>"):
                self._state, self._held = "thinking", content.removeprefix("<think>")
            case "start" if last or not "<think>".startswith(content):
                self._state = "answer start"
            case "thinking":
                yield Part("thinking", self._until("</think>", "answer start", last))
                self._after_part = True
            case "answer start" if content or last or not (style.tools or self._after_part):
                self._held = content if self._after_part else self._held
                self._state = "bare" if style.tools and style.form == "bare" and content.startswith("{") else "text"
            case "text" if style.tools and style.form == "tagged":
                yield Part("text", self._until("<tool_call>", "tagged", last))
            case "text":
                yield Part("text", self._held)
                self._held = ""
            case "tagged" if last or "</tool_call>" in self._held:
                body, closing, self._held = self._held.partition("</tool_call>")
                yield from self._call(body, f"<tool_call>{body}{closing}")
                self._state, self._after_part = "answer start", True
            case "bare" if last:
                yield from self._call(self._held, self._held)
                self._held = ""

    def _until(self, tag: str, then: _State, last: bool) -> str:
        """Releases what is certainly before the tag, and moves on if the tag is there."""
        before, found, after = self._held.partition(tag)
        if found:
            self._state, self._held = then, after
            return before.rstrip()
        keep = len(before) if last else len(before[: possible_start(before, tag)].rstrip())
        self._held = before[keep:]
        return before[:keep]

    def _call(self, body: str, as_written: str) -> Iterator[Part]:
        """What is not a well-formed call of an offered tool is kept as text, and never dropped."""
        try:
            call = from_json(body, allow_inf_nan=False)
            name, arguments = call["name"], call.get("arguments", call.get("parameters", {}))
            arguments = from_json(arguments, allow_inf_nan=False) if isinstance(arguments, str) else arguments
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            sound = name in self._style.tools and isinstance(arguments, dict)
        except (KeyError, TypeError, ValueError):
            sound = False
        if not sound:
            yield Part("text", as_written)
        elif not (self._style.one_call and self.calls):
            self.calls += 1
            yield Part("call", written, name, f"call_{secrets.token_hex(12)}")


def text_of(parts: Iterable[Part], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)
