"""Grammars for structured output and tool calls, enforced by llguidance.

Each is compiled for its own request, away from the event loop and the model thread. There is no
cache of them, so none can show one tenant what another has asked for (G6).
"""

import functools
import json
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from llguidance import LLMatcher, LLTokenizer

from tenure.gateway.chat.conversation import Schema
from tenure.gateway.chat.escaped_text import Twins
from tenure.gateway.chat.formats.description import tokens_in
from tenure.gateway.chat.formats.rules import Rules
from tenure.gateway.chat.lark import Lark
from tenure.gateway.chat.matcher import Matcher, MeteredMatcher
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.chat.schemas.limits import GENERATION_LIMITS
from tenure.gateway.chat.watching import Watcher
from tenure.gateway.text.vocabulary import Vocabulary

# For every thread, since llguidance recurses through a schema. It is only address space until it is used.
STACK_BYTES = 128 << 20

_WATCHING = "watch "  # begins the source of a grammar that needs the parser
# This ends each source that holds a client's own grammar. Without it, llguidance works out all the text that the
# grammar dictates, however long, and allows that in one tokenisation alone, which may have no twins.
_OF_A_CLIENT = '\n%llguidance {"no_forcing": true}'


class _Watching(msgspec.Struct):
    """The source of a `Watcher`. Its fields other than the style are llguidance's sources."""

    style: Style
    calls: str
    inputs: dict[str, str]
    after_input: str


class Grammars:
    def __init__(self, vocabulary: Vocabulary, end_tokens: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = sorted(end_tokens)

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._vocabulary.definition, len(self._vocabulary), self._end_tokens or None)

    @functools.cached_property
    def _twins(self) -> list[Twins]:
        return [Twins(self._vocabulary, after_backslash=after_backslash) for after_backslash in (False, True)]

    def warm_up(self) -> None:
        """Indexing the vocabulary holds the GIL for a noticeable time, so it is best done before anyone is served."""
        with suppress(ValueError):  # then only requests that need a grammar fail
            self.from_source(LLMatcher.grammar_from_json_schema({}))

    def from_source(self, source: str) -> Matcher | Watcher:
        if not source.startswith(_WATCHING):
            return self._matcher(source)
        watching = msgspec.convert(json.loads(source.removeprefix(_WATCHING)), _Watching)
        return Watcher(
            source,
            watching.style,
            self._vocabulary,
            self.tokenizer,
            self._matcher(watching.calls),
            {name: self._matcher(grammar) for name, grammar in watching.inputs.items()},
            self._matcher(watching.after_input),
            self._twins if watching.inputs else (),
        )

    def compile(self, style: Style, answer: Schema | str | None, inputs: Mapping[str, str]) -> Matcher | Watcher:
        """If the style is constrained, the output is the answer or one call. Otherwise only calls are constrained.

        Schemas have been narrowed, and strings are grammars in Lark. If the model is thinking, free text and the tag
        that ends that come first. A grammar that does not compile gives the reason in place of its first mask.
        """
        lark = Lark(self._special_tokens(style))
        rules = Rules(lark, style, inputs)
        if style.constrained:
            form = style.form
            space = " " if form.has_channels else r" /\n{0,2}/ "
            thinking = lark.until(form.thinking_tags[1]) + space if style.thinking else ""
            if isinstance(answer, str):
                start = thinking + " ".join([*map(lark.tag, form.before_answer), lark.nested(answer)])
            else:
                start = f"{thinking}({' | '.join(rules.whole_answers(answer))})"
        else:
            start = " | ".join(rules.attempts())
        source = lark.grammar(start)
        source = source + _OF_A_CLIENT if isinstance(answer, str) else LLMatcher.grammar_from_lark(source)
        if inputs or not style.constrained:
            sources = {name: grammar + _OF_A_CLIENT for name, grammar in inputs.items()}
            watching = _Watching(style, source, sources, f"start: {rules.after_input()}")
            source = _WATCHING + json.dumps(msgspec.to_builtins(watching, order="deterministic"))
        return self.from_source(source)

    def of_client(self, grammar: str) -> Matcher:
        return self._matcher(grammar + _OF_A_CLIENT)

    def _matcher(self, source: str) -> Matcher:
        kind = MeteredMatcher if source.endswith(_OF_A_CLIENT) else Matcher
        matcher = kind(LLMatcher(self.tokenizer, source, log_level=0, limits=GENERATION_LIMITS), source)
        matcher.allowed()  # the first mask is the slow one, and copies keep its work
        return matcher

    def _special_tokens(self, style: Style) -> dict[str, int]:
        tokens = tokens_in(style.form.tags, self._vocabulary.added_tokens)
        return {text: token for text, token in tokens.items() if self.tokenizer.is_special_token(token)}
