"""Divides one choice's output: first into its thinking and its answer, and then each of those into its parts."""

from collections.abc import Container
from typing import Literal

from tenure.gateway.chat.parsing.channels import ChannelSplitter
from tenure.gateway.chat.parsing.cursor import End
from tenure.gateway.chat.parsing.prose import OutputPart, Prose
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.text.transcript import possible_start


class ThinkingSplitter:
    """The first closing tag after any thought ends the thinking. The tags and the space after them go to neither.

    Before that, models repeat the tags that their prompt ended with, or think in an empty block and then in another.
    """

    def __init__(self, style: Style) -> None:
        self.held = ""
        self.tokens = 0  # how many were spent on thinking, its tags included
        self.is_open = style.thinking
        opening, self._closing = style.form.thinking_tags
        # Under a constraint the answer follows the first closing tag, whatever that answer begins with.
        self._first_tags = opening, opening.rstrip(), *([self._closing] if style.reasons else [])
        self._undecided_tokens = 0
        self._state: Literal["start", "thinking", "closed", "answer"]
        self._state = "start" if style.thinking or style.reasons else "answer"

    def divide(self, text: str, *, last: bool) -> tuple[str, str]:
        """Takes one token's text, and returns what is now known to be thinking and what to be the answer."""
        if self._state == "answer":
            return "", text
        thought, text, self.held = "", self.held + text, ""
        self._undecided_tokens += 1
        if self._state == "start":
            text = self._after_first_tags(text, last=last)
        if self.is_open:
            self._count()
        if self._state in ("start", "answer"):
            return "", text
        if self._state == "thinking":
            thought, closing, text = text.partition(self._closing)
            if not closing:
                certain = len(thought) if last else possible_start(thought, self._closing)
                self.held = thought[certain:]
                return thought[:certain], ""
        self._state, self.is_open = "answer" if text.strip() else "closed", False
        return thought, text.lstrip()

    def _after_first_tags(self, text: str, *, last: bool) -> str:
        while True:
            content = text.lstrip()
            if not last and any(tag != content and tag.startswith(content) for tag in self._first_tags):
                self.held = text
                return ""
            if not (tag := next(filter(content.startswith, self._first_tags), None)):
                self._state = "thinking" if self.is_open else "closed" if self.tokens else "answer"
                return text
            text, self.is_open = content.removeprefix(tag), tag != self._closing
            self._count()

    def _count(self) -> None:
        self.tokens += self._undecided_tokens
        self._undecided_tokens = 0


def thinking_splitter(style: Style) -> ThinkingSplitter | ChannelSplitter:
    return ChannelSplitter(style) if style.form.has_channels else ThinkingSplitter(style)


class Splitter:
    def __init__(self, style: Style, streamed: Container[str] = ()) -> None:
        """`streamed` are the tools whose long calls are returned as they are written."""
        self._thinking = Prose(style, "thinking") if style.reasons or style.thinking else None
        self._answer = Prose(style, "text", streamed) if style.tools else None

    @property
    def prose(self) -> Prose | None:
        """The one that is being read."""
        return self._thinking if self._thinking and self._thinking.text.data else self._answer

    def add(self, thought: str, text: str, *, is_thinking: bool, end: End | None) -> list[OutputPart]:
        """Takes what `ThinkingSplitter` has divided, and whether the thinking is still open after that."""
        parts = []
        if self._thinking and (thought or text or end or self._thinking.text.data):
            parts = self._thinking.add(thought, end if is_thinking else End.CUT)
            self._thinking = self._thinking if is_thinking else None
        elif thought:  # a format with channels can go back to thinking
            parts.append(OutputPart("thinking", thought))
        if self._answer:
            parts += self._answer.add(text, end)
        elif text:
            parts.append(OutputPart("text", text))
        return parts
