"""Writes a grammar in the dialect of Lark that llguidance reads."""

import json
import re
from collections.abc import Callable, Iterable

from tenure.gateway.chat.conversation import Schema

# Left free to add whitespace, a small model can add it until the window is full.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With `\u` escapes, an additional property could spell a listed one's name, and give it a value of another type.
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}

ANY_TEXT = "/(?s:.*)/"


class Lark:
    """Each method returns a part of a rule."""

    def __init__(self, special_token: Callable[[str], int | None]) -> None:
        self._special_token = special_token
        self._rules: list[str] = []

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def tag(self, tag: str) -> str:
        """No text in a grammar matches a special token, so that is named by its id."""
        token = self._special_token(tag)
        return self.text(tag) if token is None else f"<[{token}]>"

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
        self._rules.append(f"{name.upper()}: {f'({text}) {self.text(padding)}' if padding else text}")
        laziness = "[lazy]" if self._special_token(tag) is None else ""
        self._rules.append(f"{name}{laziness}: {name.upper()} {self.tag(tag)}")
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
