"""What a chat format must say of itself, and how calls are written in it."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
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
    padding: str = ""  # on each side of a value
    line_end: str = ""  # after each pair
    after_key: str = ""  # between a key's closing and its value's opening
    json_opening: str = ""  # if there is one, it stands for `value_opening` before a value that is JSON

    def before_value(self, *, is_json: bool) -> Layout:
        opening = self.json_opening if is_json and self.json_opening else self.value_opening
        return self.key_closing, self.after_key, opening, self.padding

    def write(self, key: str, value: object) -> str:
        before = self.before_value(is_json=not isinstance(value, str))
        text = value if isinstance(value, str) else dumps(value)
        return "".join([self.key_opening, key, *before, text, self.padding, self.value_closing, self.line_end])


class Keywords(NamedTuple):
    """The arguments stand between brackets, and each is a key without quotes and then a literal."""

    opening: str
    assignment: str
    comma: str
    closing: str
    constants: tuple[str, str, str] = "true", "false", "null"
    quote: str = ""  # if there is one, strings stand unescaped between two of it, and no key at any depth has quotes
    unpacking: str = ""  # stands for `opening` before one JSON object of arguments. Otherwise that stands alone.
    sorts_keys: bool = False

    def ordered(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=str.lower) if self.sorts_keys else list(keys)

    def key(self, key: str, *, is_nested: bool) -> str:
        return f"{dumps(key)}: " if is_nested and not self.quote else key + self.assignment

    def members(self, members: Mapping[str, object], *, is_nested: bool) -> str:
        keys = self.ordered(members)
        return self.comma.join(self.key(key, is_nested=is_nested) + self.literal(members[key]) for key in keys)

    def literal(self, value: object) -> str:
        if isinstance(value, dict):
            return f"{{{self.members(value, is_nested=True)}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.literal, value))}]"
        if isinstance(value, bool) or value is None:
            return self.constants[(True, False, None).index(value)]
        return f"{self.quote}{value}{self.quote}" if isinstance(value, str) and self.quote else dumps(value)


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    signs: tuple[str, ...] = ()  # a template in this format mentions all of these
    thinking_tags: tuple[str, str] = "<think>", "</think>"
    # If it has channels, the output is messages with headers, and the second thinking tag stands between any two.
    has_channels: bool = False
    before_answer: Layout = ()
    efforts: tuple[str, ...] = ()  # the only levels of reasoning that the family knows, if its template takes any
    openings: tuple[str, ...] = ()  # a call may begin at each of these. One that no layout has stands for the first.
    bare_starts: tuple[str, ...] = ()  # a call may also begin with these, but only at the start of the answer

    before_all: Layout = ()
    before: Layout = ()
    name_prefixes: tuple[str, ...] = ()  # what stands before a name where the rest of `before` is left out or cut short
    after_name: Layout | None = None  # if None, a call is one JSON object that has the name and the arguments
    arguments_key: str = "arguments"
    id_tag: str = ""  # the name may be followed by this and an id
    pairs: Pairs | None = None  # with neither pairs nor keywords, the arguments are a JSON object
    keywords: Keywords | None = None
    after: Layout = ()
    separator: str = ""
    after_all: Layout = ()

    has_short_ids: bool = False  # the family's templates may refuse any id but nine letters or digits
    # The end of a turn and the start of the model's, if the family's templates can forget to follow one with the other.
    turn_tags: tuple[str, str] | None = None
    knows_tools: bool = True

    @property
    def call_tags(self) -> tuple[str, ...]:
        layouts = self.before_all, self.before, self.after_name or (), self.pairs or (), self.after, self.after_all
        pieces = *self.openings, self.id_tag, self.quote, *(piece for layout in layouts for piece in layout)
        return tuple(dict.fromkeys(piece for piece in pieces if len(piece) > 1 and piece[0] in "<["))

    @property
    def tags(self) -> tuple[str, ...]:
        return self.thinking_tags + self.before_answer + self.call_tags

    @property
    def quote(self) -> str:
        return self.keywords.quote if self.keywords else ""

    @property
    def listing_comma(self) -> str:
        """Where calls that are not JSON objects share one list, a comma is the opening of each after the first."""
        return self.separator.strip() if self.keywords else ""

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
        if keywords := self.keywords:
            given = call.arguments
            members = given if isinstance(given, str) else keywords.members(given, is_nested=False)
            return head + keywords.opening + members + keywords.closing
        if not self.pairs:
            return head + arguments_text(call)
        if isinstance(call.arguments, str):
            return f"{head.rstrip()}\n{call.arguments}{self.pairs.line_end}"
        return head + "".join(self.pairs.write(key, value) for key, value in call.arguments.items())


def tokens_in(tags: Iterable[str], tokens: Mapping[str, int]) -> dict[str, int]:
    """A tag may be one token, or hold some among its text."""
    joined = "\0".join(tags)
    return {text: token for text, token in tokens.items() if text in joined}


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def arguments_text(call: Call) -> str:
    """The arguments as JSON, or as the model wrote them if they are malformed."""
    return call.arguments if isinstance(call.arguments, str) else dumps(call.arguments)
