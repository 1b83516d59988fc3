"""Finds where a model's thinking ends and its answer begins."""

from typing import Literal

from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.text.transcript import possible_start


class ThinkingSplitter:
    """The first closing tag ends it, wherever that stands. The tags, and the whitespace after them, go to neither."""

    def __init__(self, style: Style) -> None:
        self.held = ""
        self.tokens = 0  # how many were spent on thinking, its tags included
        self._opening, self._closing = style.form.thinking_tags
        self._undecided_tokens = 0
        self._state: Literal["start", "open", "closed", "answer"]
        self._state = "open" if style.thinking else "start" if style.reasons else "answer"

    @property
    def is_open(self) -> bool:
        return self._state == "open"

    def divide(self, text: str, *, last: bool) -> tuple[str, str]:
        """Takes one token's text, and returns what is now known to be thinking and what to be the answer."""
        if self._state == "answer":
            return "", text
        thought, text, self.held = "", self.held + text, ""
        if self._state == "start":
            if (content := text.lstrip()).startswith(self._opening):
                self._state, text, self.tokens = "open", content.removeprefix(self._opening), self._undecided_tokens
            elif self._opening.startswith(content) and not last:
                self.held, self._undecided_tokens = text, self._undecided_tokens + 1
                return "", ""
            else:
                self._state = "answer"
                return "", text
        if self._state == "open":
            self.tokens += 1
            thought, closing, text = text.partition(self._closing)
            if not closing:
                certain = len(thought) if last else possible_start(thought, self._closing)
                self.held = thought[certain:]
                return thought[:certain], ""
        self._state = "answer" if text.strip() else "closed"
        return thought, text.lstrip()
