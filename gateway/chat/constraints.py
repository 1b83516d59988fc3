"""Turns what a request demands of its output into a grammar, or refuses it before any output."""

import dataclasses
import json
from collections.abc import Mapping

from tenure.engine.api import Sampling
from tenure.gateway.chat.conversation import INPUT, Language, Schema
from tenure.gateway.chat.grammar import Grammars
from tenure.gateway.chat.languages import as_lark
from tenure.gateway.chat.matcher import Matcher
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.chat.schemas.narrowing import Narrower
from tenure.gateway.chat.schemas.refusals import unenforceable
from tenure.gateway.chat.watching import Watcher
from tenure.gateway.errors import ApiError

MAX_SCHEMA_BYTES = 256_000
MAX_SCHEMA_KEYS = 1000  # in one object. The time to compile its properties grows with their square.
MAX_SCHEMA_DEPTH = 4000  # llguidance recurses through references, and running out of stack would end the process

# An input that has a grammar is written as a JSON string in every format.
_QUOTED_INPUT: Schema = {"properties": {INPUT: {}}}
_ANSWER, _TOOL_INPUT = "`structured_outputs`", "The grammar of the tool {!r}"  # the subjects of refusals


class Constraints:
    """It narrows the schemas when it is made. `tools` are the tools whose calls are enforced."""

    def __init__(
        self,
        grammars: Grammars,
        answer: Schema | Language | None,
        tools: Mapping[str, Schema],
        inputs: Mapping[str, Language],
    ) -> None:
        _check_size([answer, inputs, tools])
        self._grammars = grammars
        self._narrower = narrower = Narrower(grammars.tokenizer)
        narrowed = narrower.answer(answer) if isinstance(answer, dict) else None
        self._answer = as_lark(answer, _ANSWER) if isinstance(answer, Language) else narrowed
        self._inputs = {name: as_lark(inputs[name], _TOOL_INPUT.format(name[:100])) for name in inputs}
        self.tools = {
            name: _QUOTED_INPUT if name in inputs else narrower.parameters(name, tools[name]) for name in tools
        }

    def applied(self, sampling: Sampling, style: Style) -> Sampling:
        """Returns the sampling with its grammar. The style must hold the narrowed `tools`."""
        grammar = self._grammars.compile(style, self._answer, self._inputs)
        whole, inputs = (grammar.calls, grammar.inputs) if isinstance(grammar, Watcher) else (grammar, {})
        for name, matcher in inputs.items():
            _require_mask(matcher, _TOOL_INPUT.format(name[:100]))
        mask = whole.allowed()
        # Only by itself does a client's grammar give errors by its own lines, or a first mask if thinking comes first.
        if isinstance(self._answer, str) and (isinstance(mask, str) or style.thinking):
            _require_mask(self._grammars.of_client(self._answer), _ANSWER)
        if isinstance(mask, str):
            raise self._narrower.refusal_of_whole(mask)
        return dataclasses.replace(sampling, grammar=grammar, ignore_eos=False)


def _require_mask(matcher: Matcher, subject: str) -> None:
    if isinstance(problem := matcher.allowed(), str):
        raise unenforceable(subject, problem)


def _check_size(schemas: object) -> None:
    if len(json.dumps(schemas)) > MAX_SCHEMA_BYTES:
        raise _too_large(f"The schemas are larger than the limit of {MAX_SCHEMA_BYTES} bytes.")
    level, depth, targets = [schemas], 0, set()
    while level:
        if any(isinstance(node, dict) and len(node) > MAX_SCHEMA_KEYS for node in level):
            raise _too_large(f"An object in a schema has more than the limit of {MAX_SCHEMA_KEYS} keys.")
        targets |= {str(node["$ref"]) for node in level if isinstance(node, dict) and "$ref" in node}
        parts = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level, depth = [part for group in parts for part in group], depth + 1
    if depth * (len(targets) + 1) > MAX_SCHEMA_DEPTH:
        references = f"The schemas' {len(targets)} references at a depth of {depth}"
        raise _too_large(f"{references} could nest deeper than the limit of {MAX_SCHEMA_DEPTH}.")


def _too_large(message: str) -> ApiError:
    return ApiError(400, "schema_too_large", message)
