"""Reads one choice's deltas as parts, and groups those into blocks. Each is thinking, text or one tool call."""

from collections.abc import Container, Iterable, Iterator
from typing import Literal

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


Change = tuple[Literal["open", "add", "close"], int, OutputPart]


class Blocks:
    """Anthropic's API and the Responses API both stream blocks, with events that open, add to and close each one."""

    def __init__(self, style: Style, streamed: Container[str]) -> None:
        self.closed: list[OutputPart] = []
        self.reader = PartReader(style, streamed)
        self._open: list[OutputPart] = []

    def add(self, delta: Delta) -> Iterator[Change]:
        """Yields (action, block number, part). The part has no text for "open", and all of the block's for "close"."""
        for part in self.reader.read(delta):
            if self._open and part.kind != self._open[0].kind:
                yield self._close()
            if not self._open:
                yield "open", len(self.closed), part._replace(text="", status="in_progress")
            self._open.append(part)
            if part.text:
                yield "add", len(self.closed), part
            if part.kind == "call" and part.status != "in_progress":
                yield self._close()
        if delta.finish and not (self._open or self.closed):  # clients assume that there is at least one block
            self._open.append(OutputPart("text", ""))
            yield "open", 0, OutputPart("text", "", status="in_progress")
        if delta.finish and self._open:
            yield self._close(is_cut=delta.finish == "length")

    def _close(self, *, is_cut: bool = False) -> Change:
        block = self._open[-1]._replace(text="".join(part.text for part in self._open))
        self.closed.append(block._replace(status="incomplete") if is_cut else block)
        self._open = []
        return "close", len(self.closed) - 1, self.closed[-1]
