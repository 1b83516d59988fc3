"""Writes a grammar in the dialect of Lark that llguidance reads."""

import json
import re
from collections.abc import Iterable, Mapping

from tenure.gateway.chat.conversation import Schema

# Left free to add whitespace, a small model can add it until the window is full.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With `\u` escapes, an additional property could spell a listed one's name, and give it a value of another type.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}

ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Each method returns a part of a rule."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special_tokens = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._rules: list[str] = []

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def tag(self, tag: str) -> str:
        """No text in a grammar matches a special token, so that is named by its id."""
        tokens, pieces = self._special_tokens, filter(None, self._special.split(tag))
        return " ".join(f"<[{tokens[piece]}]>" if piece in tokens else self.text(piece) for piece in pieces)

    def opening(self, tag: str) -> str:
        """A matcher that joins in at a tag is given what has been written as text, even if that was a special token."""
        first = next(filter(None, self._special.split(tag)))
        return (
            self.text(tag) if first == tag else f"({self.text(tag)} | {self.text(first)} {self.tag(tag[len(first) :])})"
        )

    def token_or_text(self, tag: str) -> str:
        return " ".join(f"({self.text(piece)} | {self.tag(piece)})" for piece in self._special.split(tag) if piece)

    def rule(self, body: str) -> str:
        self._rules.append(f"{(name := f'rule_{len(self._rules)}')}: {body}")
        return name

    def json(self, schema: Schema) -> str:
        text = json.dumps(schema, ensure_ascii=False)
        can_respell = '"additionalProperties": {' in text and "\\u00" not in text  # only `\u` spells a control code
        return f"%json {json.dumps(schema | {'x-guidance': _SPACING | (_SHORT_ESCAPES if can_respell else {})})}"

    def regex(self, pattern: str) -> str:
        return "/{}/".format(pattern.replace("/", r"\/"))

    def until(self, tag: str, least: int = 0, most: int | None = None, padding: str = "") -> str:
        """Any text without the tag, of so many characters, and then the padding and the tag."""
        name, holding = f"text_{len(self._rules)}", self.regex(f"(?s:.*){re.escape(tag)}(?s:.*)")
        text = f"/(?s:.){{{least},{'' if most is None else most}}}/ & ~{holding}"
        lead, *special = self._special.split(tag)
        if special:  # the text that leads to the tag's first special token must be in the same lexeme
            padding, tag = padding + lead, tag.removeprefix(lead)
        self._rules.append(f"{name.upper()}: {f'({text}) {self.text(padding)}' if padding else text}")
        self._rules.append(f"{name}{'' if special else '[lazy]'}: {name.upper()} {self.tag(tag)}")
        return name

    def text_not_starting(self, patterns: Iterable[str]) -> str:
        name, starting = f"TEXT_{len(self._rules)}", self.regex(f"(?:{'|'.join(patterns)})(?s:.*)")
        self._rules.append(f"{name}: {ANY_TEXT} & ~{starting}")
        return name

    def nested(self, grammar: str) -> str:
        self._rules.append(f"{(name := f'grammar_{len(self._rules)}')}: %lark {{\n{grammar}\n}}")
        return name

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])
