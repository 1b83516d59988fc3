"""A conversation in no particular protocol."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AfterValidator

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
INPUT = "input"  # the only argument of a tool that takes free text

Json = dict[str, Any]


def _finite(schema: Json) -> Json:
    json.dumps(schema, allow_nan=False)
    return schema


Schema = Annotated[Json, AfterValidator(_finite)]


class Call(NamedTuple):
    id: str
    name: str
    arguments: Json | str  # a string is a model's own malformed arguments, which a client has sent back


class Turn(NamedTuple):
    role: str
    text: str
    calls: Sequence[Call] = ()
    answers: str | None = None  # in a tool's turn, the call's id
    thinking: str = ""  # in the assistant's turn, what it thought first


class Tool(NamedTuple):
    name: str
    description: str
    parameters: Schema


class Language(NamedTuple):
    """The texts that a client allows, if no JSON schema describes them."""

    kind: Literal["regex", "grammar", "choice"]
    texts: Sequence[str]  # the choices, or else one definition


class Conversation(NamedTuple):
    turns: Sequence[Turn]
    tools: Sequence[Tool] = ()
    use: Literal["none", "auto", "required"] = "auto"
    only: frozenset[str] | None = None  # the names of the tools that may be called, if not all may
    one_call: bool = False
    strict: frozenset[str] = frozenset()  # the tools whose calls are held to their schemas even if none is forced
    inputs: Mapping[str, Language] = {}  # for the tools that take text in a grammar of their own
    schema: Schema | None = None
    language: Language | None = None  # of the answer, in place of a schema
    thinking: bool | None = None  # None leaves it to the template
    opening: str = ""  # the start of the answer, which the model continues
    time: int | None = None  # when it was sent, in milliseconds since 1970, for a template that shows the date
    unlisted: Sequence[Tool] = ()  # more tools that may be called, whose definitions stand in the turns
    variables: Mapping[str, Any] = {}  # a client's own variables for the template
    add_generation_prompt: bool = True  # whether the template opens the assistant's next turn
