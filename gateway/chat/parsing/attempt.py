"""Text that may turn out to be a call."""

from dataclasses import dataclass, field

from tenure.gateway.chat.conversation import Schema
from tenure.gateway.chat.formats.description import dumps
from tenure.gateway.chat.parsing.cursor import Malformed


class NoCall(Malformed):
    """The text never began a call. It only mentions a tag, or is JSON of another kind."""


@dataclass(eq=False)
class Attempt:
    start: int
    has_opening: bool = False  # it begins with an opening tag
    is_expected: bool = False  # it stands where the model makes calls, so it needs no closing tag to prove itself
    is_object: bool = False  # the name and the arguments are members of one JSON object
    name: str | None = None
    parameters: Schema = field(default_factory=dict)
    is_offered: bool = False  # if it is completed, it may be returned
    is_enforced: bool = False  # a grammar is holding it to its schema
    is_free: bool = False  # a grammar has no more to say about it
    keys: set[str] = field(default_factory=set)
    # The arguments as JSON, less what has been streamed. Only a complete call is given the last brace.
    pieces: list[str] = field(default_factory=lambda: ["{"])
    id: str = ""  # it gets one when its first part is returned

    def add_key(self, key: str) -> None:
        self.add(f"{', ' if self.keys else ''}{dumps(key)}: ")
        self.keys.add(key)

    def add(self, piece: str) -> None:
        self.pieces.append(piece)
