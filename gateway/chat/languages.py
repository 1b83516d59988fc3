"""A client's own grammar, regular expression or list of choices, as a grammar in llguidance's dialect of Lark."""

import json
import re
from typing import Annotated

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark
from pydantic import Field

from tenure.gateway.chat.conversation import Language
from tenure.gateway.chat.schemas.refusals import unenforceable
from tenure.gateway.chat.schemas.rust_regex import narrowed

# llguidance recurses through the rules, and running out of stack would end the process.
GrammarText = Annotated[str, Field(max_length=32_000)]

_GBNF_RULE = re.compile(r"^[ \t]*+root[ \t]*+::=", re.MULTILINE)
_QUOTED = r'"(?:[^"\\\n]|\\.)*+"?|(?://|#).*|/(?:[^/\\\n]|\\.)*+/?'  # strings, comments and regular expressions
# These would get round the limits on schemas, name control tokens, or need tokens to be taken back.
_EXTENSION = re.compile(rf"{_QUOTED}|(%(?!import|ignore)\w+|<[^\s<>]+>|\[[^\[\]\n]*+\] *+:)")
_NEGATION = re.compile(rf"{_QUOTED}|(~(?!\s*\d))")  # before a number, `~` is Lark's repetition


def as_lark(language: Language, subject: str) -> str:
    if language.kind == "choice":
        return f"start: CHOICE\nCHOICE: {' | '.join(json.dumps(text, ensure_ascii=False) for text in language.texts)}"
    [definition] = language.texts
    return _of_regex(definition) if language.kind == "regex" else _of_grammar(definition, subject)


def _of_regex(pattern: str) -> str:
    """The whole text must match, so anchors at its ends say nothing."""
    unanchored = re.sub(r"^\^|(?<!\\)((?:\\\\)*+)\$\Z", r"\1", pattern)
    return f"start: /{regex_to_lark(narrowed(unanchored), '')}/" if unanchored else 'start: ""'


def _of_grammar(definition: str, subject: str) -> str:
    """Takes Lark, or the GBNF of llama.cpp and vLLM."""
    if _GBNF_RULE.search(definition):
        try:
            definition = gbnf_to_lark(definition).replace("%llguidance {}", "", 1)
        except Exception as error:  # the library raises nothing more specific
            raise unenforceable(subject, str(error)[:500]) from error
    if extension := next(filter(None, _EXTENSION.findall(definition)), None):
        raise unenforceable(subject, f"`{extension[:100]}` is not supported")
    if any(_NEGATION.findall(definition)):  # it is llguidance's own, and a narrower class under it would allow more
        return definition
    return re.sub(_QUOTED, _with_narrow_classes, definition)


def _with_narrow_classes(quoted: re.Match[str]) -> str:
    """Lark reads `.` as llguidance does, and a grammar for patches needs it to match a carriage return."""
    is_regex = quoted[0].startswith("/") and not quoted[0].startswith("//")
    return narrowed(quoted[0], with_dot=False) if is_regex else quoted[0]
