"""Divides output in OpenAI's Harmony format into thinking and an answer.

The output is a series of messages, and each one's header names its channel and any recipient. A header's fields come in
any order, so a call's header is passed on in the one form that the format's description gives.
"""

import re
from typing import Literal

from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.text.transcript import possible_start

_ROLE, _HEADER_END, _MESSAGE_END = "<|start|>assistant", "<|message|>", "<|end|>"
_HEADER_STARTS = "<|start|>", "<|channel|>", "<|constrain|>", "to="
# Models sometimes leave out one of the tags between two messages, or put a line break between those tags.
_DIVIDERS = ("<|end|><|start|>", "<|end|>\n<|start|>", "<|end|><|channel|>", "<|start|>assistant<|channel|>")
_LONGEST_HEADER = 400
_CUT_HEADER = re.compile(r"(?:<\|\w+\|>|to=[^\s<]*|assistant|analysis|commentary|final|json|\s)*+\S*")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)(?:functions\.)?([^<\n]+?)(?: +(?:json|code))?\s*(?:<\||$)")
_CHANNEL = re.compile(r"\|>\s*(analysis|commentary|final)")
_ESCAPE = re.compile(r"\\.", re.DOTALL)


class ChannelSplitter:
    """It takes the place of `ThinkingSplitter`."""

    def __init__(self, style: Style) -> None:
        self.held = ""
        self.tokens = 0  # how many were spent on thinking, its headers included
        self.is_open = style.thinking  # whether the last header began thinking
        self._form, self._is_constrained = style.form, style.constrained
        self._state: Literal["header", "message", "last message"] = "message" if style.thinking else "header"
        # A grammar holds the answer to its schema only after the proper divider, so no other may count.
        self._dividers = style.form.thinking_tags[1:] if style.constrained else _DIVIDERS
        self._arguments: list[str] | None = None  # so far, if the message is a call
        self._undecided_tokens = 0
        self._has_thought, self._has_answered = style.thinking, False

    def divide(self, text: str, *, last: bool) -> tuple[str, str]:
        """Takes one token's text, and returns what is now known to be thinking and what to be the answer."""
        thought = answer = ""
        text, self.held = self.held + text, ""
        self._undecided_tokens += 1
        is_thinking = self.is_open and self._state == "message"
        while text:
            if self._state == "header":
                piece, text = self._header(text, last=last)
            elif self._state == "message":
                piece, text = self._message(text, last=last)
            else:
                piece, text = text, ""
            if self.is_open:
                thought += piece
                self._has_thought |= bool(piece)
            else:
                answer += piece
                self._has_answered |= bool(piece)
        is_divider = self._state == "header" and self.is_open and self.held in ("<|start|>", _ROLE)
        if is_thinking or is_divider or self._state != "header":
            self.tokens += self._undecided_tokens if is_thinking or self.is_open else 0
            self._undecided_tokens = 0
        return thought, answer

    def _header(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns what stands for the header in the output, and the text after it."""
        if text.startswith(_ROLE) and text != _ROLE:  # what follows the role is read as if it came first
            return "", text.removeprefix(_ROLE)
        header, end, message = text.partition(_HEADER_END)
        content = header.lstrip()
        is_header = (not content or content.startswith(_HEADER_STARTS)) and len(header) <= _LONGEST_HEADER
        if not end:
            may_be_header = any(start.startswith(content[: len(start)]) for start in (*_HEADER_STARTS, _HEADER_END))
            if may_be_header and not last and len(text) < _LONGEST_HEADER + len(_HEADER_END):
                self.held = text
                return "", ""
            if is_header and _CUT_HEADER.fullmatch(header):
                return "", ""
        if not (is_header and end):
            header, message = "", text
        recipient = _RECIPIENT.search(header)
        self.is_open = not recipient and _CHANNEL.findall(header)[-1:] == ["analysis"]
        self._state = "last message" if self._is_constrained and not self.is_open else "message"
        self._arguments = [] if recipient else None
        gap = "\n\n" * (self._has_thought if self.is_open else self._has_answered)
        call = [*self._form.before, recipient[1], *(self._form.after_name or ())] if recipient else []
        return "".join([gap, *call]), message

    def _message(self, text: str, *, last: bool) -> tuple[str, str]:
        """Returns what is known to belong to the message, and the text after its end."""
        end = min((text.index(divider) for divider in self._dividers if divider in text), default=None)
        if end is None:
            certain = min(possible_start(text, divider) for divider in self._dividers)
            if last and not text.startswith(_MESSAGE_END, certain):
                return text, ""
            self.held = text[certain:]
            return self._noted(text[:certain]), ""
        message = self._noted(text[:end])
        if _ESCAPE.sub("", "".join(self._arguments or ())).count('"') % 2:  # a string among the arguments quotes it
            return message + text[end], text[end + 1 :]
        self._state = "header"
        return message, text[end:].removeprefix(_MESSAGE_END)

    def _noted(self, piece: str) -> str:
        if self._arguments is not None:
            self._arguments.append(piece)
        return piece
