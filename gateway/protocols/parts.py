"""Reads one choice's deltas as parts: thinking, text and tool calls."""

from collections.abc import Container, Iterable

from tenure.engine.api import FinishReason
from tenure.gateway.chat.parsing.cursor import End
from tenure.gateway.chat.parsing.prose import OutputPart
from tenure.gateway.chat.parsing.splitter import Splitter
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.generation.choice import Delta


class PartReader:
    def __init__(self, style: Style, streamed: Container[str]) -> None:
        """`streamed` are the tools whose long calls are returned as they are written."""
        self.has_called = False  # whether a call was completed
        self._broke_off = False  # whether a call was returned in part, and then never completed
        self._splitter, self._closing = Splitter(style, streamed), style.form.after[-1:]

    def read(self, delta: Delta) -> list[OutputPart]:
        # A stop string cuts the output off, unless it is a call's closing tag, which some clients stop at.
        ends_turn = delta.finish == "stop" and (not delta.stop or delta.stop.strip() in self._closing)
        end = End.TURN if ends_turn else End.CUT if delta.finish else None
        parts = self._splitter.add(delta.thought, delta.text, is_thinking=delta.is_thinking, end=end)
        for part in parts:
            self.has_called |= part.kind == "call" and part.status == "completed"
            self._broke_off |= part.status == "incomplete"
        return parts

    def finish(self, delta: Delta) -> FinishReason | None:
        """`length` is the only way that every protocol has to warn of a call that was sent only in part."""
        return "length" if delta.finish and self._broke_off else delta.finish


def text_of(parts: Iterable[OutputPart], kind: str) -> str:
    return "".join(part.text for part in parts if part.kind == kind)
