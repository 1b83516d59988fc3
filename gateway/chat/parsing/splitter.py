"""Divides one choice's output into its parts."""

from collections.abc import Container

from tenure.gateway.chat.parsing.cursor import End
from tenure.gateway.chat.parsing.prose import OutputPart, Prose
from tenure.gateway.chat.parsing.style import Style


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
        if self._answer:
            parts += self._answer.add(text, end)
        elif text:
            parts.append(OutputPart("text", text))
        return parts
