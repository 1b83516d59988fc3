"""Groups a model's output into blocks, each of which is thinking, text or one tool call.

Anthropic's API and OpenAI's Responses API both stream such blocks, with events that open, add to and close each one.
"""

from collections.abc import Container, Iterator
from typing import Literal

from tenure.gateway.chat.parsing.prose import OutputPart
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.generation.choice import Delta
from tenure.gateway.protocols.parts import PartReader

Change = tuple[Literal["open", "add", "close"], int, OutputPart]


class Blocks:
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
