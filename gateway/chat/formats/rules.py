"""The grammar of calls, derived from a format's description. Every schema here has been narrowed."""

import re
from collections.abc import Iterable

from tenure.gateway.chat.conversation import INPUT, Schema
from tenure.gateway.chat.formats.description import Pairs, dumps
from tenure.gateway.chat.formats.keyword_rules import KeywordRules
from tenure.gateway.chat.formats.value_types import definitions_of, is_free_text, is_plain_object, properties_of
from tenure.gateway.chat.lark import ANY_TEXT, Lark
from tenure.gateway.chat.parsing.style import NAMING, Style


class Rules:
    """A call of a tool whose input has a grammar of its own stops after the quote that opens that input."""

    def __init__(self, lark: Lark, style: Style, with_grammars: Iterable[str]) -> None:
        self._lark, self._style, self._form = lark, style, style.form
        self._with_grammars = frozenset(with_grammars)
        # What follows the arguments: to the end of the answer if that is one call, and otherwise any text.
        self._end = self._layout(self._form.after_all) if style.constrained else ANY_TEXT
        self._comma = lark.regex(self._form.listing_comma + r"[ \n]{0,16}")
        if self._form.listing_comma and not style.constrained:  # the token that ends a call may also open the next
            self._end = f"({self._comma} | {self._layout(self._form.after_all)})"

    def whole_answers(self, answer: Schema | None) -> list[str]:
        """All that a constrained model may say: the JSON answer, if it may give one, and a call of each tool."""
        form, tools = self._form, self._style.tools
        if answer is not None and tools and not form.openings:
            return [self._lark.json(self._answer_or_call(answer))]
        calls = [_joined(self._layout(form.before_all + form.before), self._call(name)) for name in tools]
        return calls if answer is None else [_joined(self._layout(form.before_answer), self._lark.json(answer)), *calls]

    def attempts(self) -> list[str]:
        """All that a free model may say from a place where a call may begin: a call, or what does not open one."""
        lark, form = self._lark, self._form
        rules, starts = [], list(map(re.escape, form.openings))
        # A call without its opening tag is held to its schema too, once it has named its tool.
        for name in sorted(self._style.enforced) if form.after_name is None else ():
            starts.append(NAMING + re.escape(dumps(name)))
            arguments = self._json_arguments(name, lark.text("}"), ANY_TEXT)
            rules.append(_joined(lark.regex(starts[-1]), lark.text(f', "{form.arguments_key}": '), arguments))
        openings = [_joined(lark.opening(tag), self._layout(form.after_opening(tag))) for tag in form.openings]
        if form.listing_comma:
            starts.append(form.listing_comma)
            openings.append(self._comma)
        if openings:
            rules.append(f"({' | '.join(openings)}) ({' | '.join(map(self._call, self._style.tools))})")
        return [*rules, lark.text_not_starting(starts)]

    def after_input(self) -> str:
        """The rest of a call that stopped at its input, from the quote that closes that."""
        lark, form = self._lark, self._form
        if form.pairs:
            closing = self._layout(('"', form.pairs.padding, form.pairs.value_closing, form.pairs.line_end))
        elif form.keywords:
            closing = lark.text('"' + form.keywords.closing)
        else:
            closing = lark.text('"}}' if form.after_name is None else '"}')
        return _joined(closing, self._layout(form.after), self._end)

    def _call(self, name: str) -> str:
        """From the name on."""
        lark, form, parameters = self._lark, self._form, self._style.tools[name]
        rest = self._layout(form.after), self._end
        if form.after_name is None:
            return _joined(lark.text(form.json_start(name)), self._json_arguments(name, lark.text("}"), *rest))
        head = _joined(lark.text(name), self._layout(form.after_name))
        if (keywords := form.keywords) and name in self._with_grammars:
            return _joined(head, lark.text(f'{keywords.opening}{keywords.key(INPUT, is_nested=False)}"'))
        if keywords and name in self._style.enforced:
            return _joined(head, KeywordRules(lark, keywords, parameters).arguments(), *rest)
        if not form.pairs:
            return _joined(head, self._json_arguments(name, *rest))
        if name in self._with_grammars:
            return _joined(head, self._key(form.pairs, INPUT, is_json=True), lark.text('"'))
        if name not in self._style.enforced:  # the model is set free as soon as its name has ended
            ends = lark.text("\n"), lark.tag(form.pairs.key_opening), rest[0]
            return f"{head} ({' | '.join(ends)}) {ANY_TEXT}"
        if not is_plain_object(parameters, parameters):
            return _joined(head, self._json_arguments(name, *rest))
        return _joined(head, *(self._pair(form.pairs, parameters, key) for key in properties_of(parameters)), *rest)

    def _json_arguments(self, name: str, *rest: str) -> str:
        if name in self._with_grammars:
            return self._lark.text(f'{{"{INPUT}": "')
        if name not in self._style.enforced:
            return ANY_TEXT
        return _joined(self._lark.json(self._style.tools[name]), *rest)

    def _pair(self, pairs: Pairs, parameters: Schema, key: str) -> str:
        """A string with a pattern or a format is forced into quotes, because only JSON's grammar can enforce those."""
        lark, schema, closing = self._lark, properties_of(parameters)[key], pairs.value_closing
        end = self._layout((pairs.padding, closing))
        if is_json := not is_free_text(schema, closing):
            value = f"{lark.json(schema | definitions_of(parameters))} {end}"
        elif "enum" in schema:
            value = f"({' | '.join(map(lark.text, schema['enum']))}) {end}"
        else:
            value = lark.until(closing, schema.get("minLength", 0), schema.get("maxLength"), pairs.padding)
        pair = _joined(self._key(pairs, key, is_json=is_json), value, self._layout((pairs.line_end,)))
        return pair if key in parameters.get("required", []) else f"({pair})?"

    def _key(self, pairs: Pairs, key: str, *, is_json: bool) -> str:
        after = self._layout(pairs.before_value(is_json=is_json))
        return f"{self._lark.tag(pairs.key_opening)} {self._lark.text(key)} {after}"

    def _layout(self, pieces: Iterable[str]) -> str:
        """A call in a channel is noticed only when its header is complete, and the matcher is given that as text."""
        may_be_text = self._form.has_channels and not self._style.constrained
        return " ".join(map(self._lark.token_or_text if may_be_text else self._lark.tag, filter(None, pieces)))

    def _answer_or_call(self, answer: Schema) -> Schema:
        """An answer and a bare call both begin with `{`, so they must be one schema.

        In separate rules, llguidance's lexer would always take the longer match, which is the start of the call.
        """
        tools, options = self._style.tools, [_without_definitions(answer)]
        for name, parameters in tools.items():
            members = {"name": {"const": name}, self._form.arguments_key: _without_definitions(parameters)}
            options.append(
                {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
            )
        definitions = {name: part for s in (answer, *tools.values()) for name, part in s.get("$defs", {}).items()}
        return {"anyOf": options, "$defs": definitions}


def _without_definitions(schema: Schema) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword != "$defs"}


def _joined(*parts: str) -> str:
    return " ".join(filter(None, parts))
