"""What a chat format must say of itself, and how calls are written in it."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tenure.gateway.chat.conversation import Call

# Tags and fixed text, piece by piece. A piece of whitespace is written as it stands, and may be any when it is read.
Layout = tuple[str, ...]


class Pairs(NamedTuple):
    """Each argument is a key and a value between tags. A value is JSON, except that a string has no quotes."""

    key_opening: str
    key_closing: str
    value_opening: str
    value_closing: str
    padding: str = ""  # on each side of a value, and after each pair


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    signs: tuple[str, ...] = ()  # a template in this format mentions all of these
    thinking_tags: tuple[str, str] = "<think>", "</think>"
    openings: tuple[str, ...] = ()  # a call may begin at each of these. One that no layout has stands for the first.
    bare_starts: tuple[str, ...] = ()  # a call may also begin with these, but only at the start of the answer

    before_all: Layout = ()
    before: Layout = ()
    after_name: Layout | None = None  # if None, a call is one JSON object that has the name and the arguments
    arguments_key: str = "arguments"
    id_tag: str = ""  # the name may be followed by this and an id
    pairs: Pairs | None = None  # if None, the arguments are a JSON object
    after: Layout = ()
    separator: str = ""
    after_all: Layout = ()

    has_short_ids: bool = False  # the family's templates may refuse any id but nine letters or digits
    knows_tools: bool = True

    @property
    def call_tags(self) -> tuple[str, ...]:
        layouts = self.before_all, self.before, self.after_name or (), self.pairs or (), self.after, self.after_all
        pieces = *self.openings, self.id_tag, *(piece for layout in layouts for piece in layout)
        return tuple(dict.fromkeys(piece for piece in pieces if len(piece) > 1 and piece[0] in "<["))

    def after_opening(self, opening: str) -> Layout:
        """What comes between the opening and the call's name."""
        lead = self.before_all + self.before
        return lead[(lead.index(opening) if opening in lead else 0) + 1 :]

    def json_start(self, name: str) -> str:
        return f'{{"name": {dumps(name)}, "{self.arguments_key}": '

    def call_id(self, given: str) -> str:
        if not self.has_short_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def write(self, calls: Sequence[Call]) -> str:
        """As the model would have written them."""
        written = self.separator.join("".join([*self.before, self._body(call), *self.after]) for call in calls)
        return "".join([*self.before_all, written, *self.after_all])

    def _body(self, call: Call) -> str:
        if self.after_name is None:
            call_id = f', "id": {dumps(self.call_id(call.id))}' if self.has_short_ids else ""
            return f"{self.json_start(call.name)}{arguments_text(call)}{call_id}}}"
        head = call.name + "".join(self.after_name)
        if not self.pairs:
            return head + arguments_text(call)
        before_key, after_key, before_value, after_value, padding = self.pairs
        if isinstance(call.arguments, str):
            return f"{head.rstrip()}\n{call.arguments}{padding}"
        values = {key: value if isinstance(value, str) else dumps(value) for key, value in call.arguments.items()}
        return head + "".join(
            f"{before_key}{key}{after_key}{before_value}{padding}{value}{padding}{after_value}{padding}"
            for key, value in values.items()
        )


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def arguments_text(call: Call) -> str:
    """The arguments as JSON, or as the model wrote them if they are malformed."""
    return call.arguments if isinstance(call.arguments, str) else dumps(call.arguments)
