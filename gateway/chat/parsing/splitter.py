"""Divides one choice's output into its parts."""

from collections.abc import Container, Iterable

from tenure.gateway.chat.parsing.cursor import End
from tenure.gateway.chat.parsing.prose import OutputPart, Prose
from tenure.gateway.chat.parsing.style import Style


class Splitter:
    def __init__(self, style: Style, streamed: Container[str] = ()) -> None:
        """`streamed` are the tools whose long calls are returned as they are written."""
        self.calls = 0  # how many were completed
        self.broke_off = False  # whether a call was returned in part, and then never completed
        self._style = style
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
        for part in parts:
            self.calls += part.kind == "call" and part.status == "completed"
            self.broke_off |= part.status == "incomplete"
        return parts

    def end_of(self, finish: str | None, stop: str | None) -> End | None:
        """A stop string cuts the output off, unless it is a call's closing tag, which some clients stop at."""
        if not finish:
            return None
        return End.TURN if finish == "stop" and (not stop or stop.strip() in self._style.form.after[-1:]) else End.CUT


def text_of(parts: Iterable[OutputPart], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)
