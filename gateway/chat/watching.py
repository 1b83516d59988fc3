"""A grammar that follows the output with the parser, and constrains it only while a call is being written.

The gateway later reads the same text with the same parser, so the two agree on where each call begins.
"""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from llguidance import LLTokenizer

from tenure.gateway.chat.escaped_text import Twins
from tenure.gateway.chat.matcher import Matcher
from tenure.gateway.chat.parsing.attempt import Attempt
from tenure.gateway.chat.parsing.splitter import Splitter, thinking_splitter
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Watcher:
    source: str
    style: Style
    vocabulary: Vocabulary
    tokenizer: LLTokenizer
    calls: Matcher  # of the whole output if the style is constrained, and otherwise of one attempt at a call
    inputs: Mapping[str, Matcher]  # for the tools whose input has a grammar of its own
    after_input: Matcher
    twins: Sequence[Twins]

    def start(self) -> "Watch":
        return Watch(self)


class Watch:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._style = watcher, watcher.style
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._thinking, self._splitter = thinking_splitter(watcher.style), Splitter(watcher.style)
        self._attempt: Attempt | None = None
        self._matcher = watcher.calls.start() if watcher.style.constrained else None
        self._input: Matcher | None = None
        self._has_input = self._after_backslash = False

    def advance(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._match(token)
            self._follow(token)

    def allowed(self) -> bytes | str | None:
        if not (self._input and self._matcher):
            return self._matcher.allowed() if self._matcher else None
        mask, closing = self._input.allowed(), self._matcher.allowed()
        if isinstance(mask, str) or isinstance(closing, str):
            return mask if isinstance(mask, str) else closing
        allowed = self._watcher.twins[self._after_backslash].allowed(mask)
        if self._input.is_complete and not self._after_backslash:
            allowed |= np.frombuffer(closing, np.uint8)
        return allowed.tobytes() if allowed.any() else "the grammar demands a control character in a tool's input"

    def _match(self, token: int) -> None:
        if self._input and (move := self._watcher.twins[self._after_backslash].moves.get(token)):
            twins, self._after_backslash = move
            self._input.advance(twins)
        elif self._matcher:
            self._input = None
            self._matcher.advance([token])

    def _follow(self, token: int) -> None:
        watcher, vocabulary = self._watcher, self._watcher.vocabulary
        is_hidden = vocabulary.is_hidden(token, self._style.tag_tokens)
        decoded = self._decoder.decode(b"" if is_hidden else vocabulary.spelling(token))
        thought, text = self._thinking.divide(decoded, last=False)
        self._splitter.add(thought, text, is_thinking=self._thinking.is_open, end=None)
        prose = self._splitter.prose
        attempt = prose.attempt if prose else None

        if not self._style.constrained and (not attempt or attempt.is_free):
            self._matcher = self._input = None
        elif prose and attempt and attempt is not self._attempt and not self._style.constrained:
            # Tokenising greedily never gives a control token. The decoder may hold part of a character.
            written = watcher.tokenizer.greedy_tokenize(prose.text.data[attempt.start :] + self._thinking.held)
            self._matcher, self._has_input = watcher.calls.start(), False
            self._matcher.advance(written + watcher.tokenizer.tokenize_bytes(self._decoder.getstate()[0]))
        self._attempt = attempt

        grammar = watcher.inputs.get(attempt.name or "") if attempt and not self._has_input else None
        if grammar and self._matcher and self._matcher.is_complete:
            self._input, self._matcher, self._has_input = grammar.start(), watcher.after_input.start(), True
