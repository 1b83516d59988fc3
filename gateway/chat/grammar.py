"""Grammars for structured output and forced tool calls, enforced by llguidance.

Each is compiled for its own request, away from the event loop and the model thread. There is no
cache of them, so none can show one tenant what another has asked for (G6).
"""

import functools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

from tenure.gateway.chat.conversation import Schema
from tenure.gateway.chat.formats.base import ChatFormat
from tenure.gateway.chat.lark import Lark
from tenure.gateway.chat.schemas.limits import GENERATION_LIMITS
from tenure.gateway.errors import ApiError
from tenure.gateway.text.vocabulary import Vocabulary

MAX_SCHEMA_BYTES = 256_000
MAX_SCHEMA_KEYS = 1000  # in one object. The time to compile its properties grows with their square.

# llguidance recurses through a schema and its references, and running out of stack would end the process.
MAX_SCHEMA_DEPTH = 4000
STACK_BYTES = 128 << 20  # for every thread. It is only address space until it is used.


class Matcher:
    """A compiled grammar, and also a place in it."""

    def __init__(self, matcher: LLMatcher, source: str) -> None:
        self.source = source
        self._matcher = matcher

    def start(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self.source)

    def advance(self, tokens: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(tokens))

    def allowed(self) -> bytes | str:
        mask = self._matcher.compute_bitmask()
        return self._matcher.get_error().strip().partition("\n")[0][:500] if self._matcher.is_error() else mask


class Grammars:
    def __init__(self, vocabulary: Vocabulary, end_tokens: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = sorted(end_tokens)

    @functools.cached_property
    def tokenizer(self) -> LLTokenizer:
        return LLTokenizer(self._vocabulary.definition, len(self._vocabulary), self._end_tokens or None)

    def warm_up(self) -> None:
        """Indexing the vocabulary holds the GIL for a noticeable time, so it is best done before anyone is served."""
        with suppress(ValueError):  # then only requests that need a grammar fail
            self.from_source(LLMatcher.grammar_from_json_schema({}))

    def from_source(self, source: str) -> Matcher:
        matcher = Matcher(LLMatcher(self.tokenizer, source, log_level=0, limits=GENERATION_LIMITS), source)
        matcher.allowed()  # the first mask is the slow one, and copies keep its work
        return matcher

    def compile(self, answer: Schema | None, calls: Mapping[str, Schema], form: ChatFormat, *, thinks: bool) -> Matcher:
        """Output that is a JSON value of the schema `answer`, or a call of one of the functions in `calls`.

        The schemas have been narrowed. If the model `thinks`, free text and the tag that ends its thinking come first.
        """
        lark = Lark(self._special_token)
        thinking = lark.until(form.thinking_tags[1]) + r" /\n{0,2}/ " if thinks else ""
        start = f"{thinking}({' | '.join(form.rules(lark, answer, calls))})"
        matcher = self.from_source(LLMatcher.grammar_from_lark(lark.grammar(start)))
        if isinstance(problem := matcher.allowed(), str):
            raise ApiError(400, "unsupported_schema", f"The schemas cannot be enforced as a whole, at #: {problem}")
        return matcher

    def _special_token(self, tag: str) -> int | None:
        token = self._vocabulary.added_tokens.get(tag)
        return token if token is not None and self.tokenizer.is_special_token(token) else None


def check_size(schemas: object) -> None:
    if len(json.dumps(schemas)) > MAX_SCHEMA_BYTES:
        raise ApiError(400, "schema_too_large", f"The schemas are larger than the limit of {MAX_SCHEMA_BYTES} bytes.")
    level, depth, targets = [schemas], 0, set()
    while level:
        if any(isinstance(node, dict) and len(node) > MAX_SCHEMA_KEYS for node in level):
            raise ApiError(
                400, "schema_too_large", f"An object in a schema has more than the limit of {MAX_SCHEMA_KEYS} keys."
            )
        targets |= {str(node["$ref"]) for node in level if isinstance(node, dict) and "$ref" in node}
        parts = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level, depth = [part for group in parts for part in group], depth + 1
    if depth * (len(targets) + 1) > MAX_SCHEMA_DEPTH:
        problem = (
            f"{len(targets)} references at a depth of {depth} could nest deeper than the limit of {MAX_SCHEMA_DEPTH}"
        )
        raise ApiError(400, "schema_too_large", f"The schemas' {problem}.")
