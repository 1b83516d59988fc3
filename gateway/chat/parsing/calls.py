"""Reads one call, from its opening to its closing, and forgives the slips whose meaning is plain."""

import json
import re

from tenure.gateway.chat.formats.description import Keywords, dumps
from tenure.gateway.chat.formats.value_types import type_of, types_of
from tenure.gateway.chat.parsing import literals
from tenure.gateway.chat.parsing.attempt import Attempt, NoCall
from tenure.gateway.chat.parsing.cursor import End, Malformed, TextCursor, Wait, finished, run_without
from tenure.gateway.chat.parsing.pairs import PairReader
from tenure.gateway.chat.parsing.style import NAMING, Style
from tenure.gateway.chat.parsing.tags import Tags

_NAMING = re.compile(NAMING)
_ARGUMENTS = "arguments", "parameters"
_BARE_STRING = run_without(",}<\n")


class CallReader:
    def __init__(self, text: TextCursor, style: Style) -> None:
        self.tags = Tags(text, style.form)
        self._text, self._style, self._form = text, style, style.form
        self._pairs = style.form.pairs and PairReader(self.tags, style.form.pairs, looks_ahead=not style.enforced)

    def read(self, call: Attempt) -> Wait[None]:
        """Begins after the opening, if there is one. Raises Malformed unless the call is completely written."""
        if (yield from self._text.skip_space()) == "{":
            call.is_object = True
            yield from self._object(call)
        elif self._form.after_name is None:
            raise NoCall
        else:
            yield from self._name_and_arguments(call)
        if call.name is None:
            raise Malformed
        call.is_free |= not call.has_opening
        if not (yield from self.tags.closing(is_expected=call.is_expected, is_object=call.is_object)):
            raise Malformed

    def _name_and_arguments(self, call: Attempt) -> Wait[None]:
        text = self._text
        self._name(call, (yield from self.tags.name()))
        first = yield from text.skip_space()
        if call.has_opening and (yield from self._lacks_arguments()):
            return
        if keywords := self._form.keywords:
            yield from self._keywords(call, keywords)
        elif first == "{":
            yield from self._arguments(text, call)
        elif self._pairs and (yield from self._pairs.begins()):
            yield from self._pairs.read(call)
        elif first == '"' and not self._pairs:
            yield from self._arguments(text, call)
        elif not (self._pairs and (not first or (yield from text.sees(*filter(str.strip, self._form.after))))):
            raise NoCall

    def _lacks_arguments(self) -> Wait[bool]:
        """For a tool without parameters, models leave out the empty brackets."""
        text, form = self._text, self._form
        if form.after or not form.after_name:
            return bool((yield from text.sees(*form.after[-1:])))
        return (yield from text.ends_turn()) and text.data.rstrip().endswith(form.after_name[-1])

    def _keywords(self, call: Attempt, keywords: Keywords) -> Wait[None]:
        text = self._text
        if (yield from text.take(keywords.unpacking)):
            yield from self._members(text, call)
            if not (yield from text.take_spaced(keywords.closing)):
                raise Malformed
        elif (yield from text.take(keywords.opening)):
            while (yield from literals.has_more(text, keywords.closing, is_first=not call.keys)):
                key = yield from literals.key(text, keywords, keywords.assignment)
                yield from self._member(text, call, key, keywords)
        else:
            raise NoCall

    def _name(self, call: Attempt, name: str) -> None:
        style = self._style
        if call.name is not None:
            raise Malformed
        if name not in style.tools and not call.has_opening:
            raise NoCall
        call.name, call.parameters = name, style.tools.get(name, {})
        call.is_enforced = name in style.enforced and (style.constrained or self._is_seen_by_grammar(call, name))
        call.is_offered = name in style.tools and call.is_enforced == (name in style.enforced)
        call.is_free = not call.is_enforced

    def _is_seen_by_grammar(self, call: Attempt, name: str) -> bool:
        """A call that began in any other way was not held to its schema, so it may not be returned."""
        naming = self._form.after_name is None and _NAMING.match(self._text.data, call.start)
        return call.has_opening or bool(naming and self._text.data.startswith(dumps(name), naming.end()))

    def _object(self, call: Attempt, *, is_nested: bool = False) -> Wait[None]:
        """Any other member makes it something else than a call, such as a tool's definition."""
        text, seen, early = self._text, set[str](), ""
        text.at += 1
        if (yield from text.skip_space()) not in literals.QUOTES:
            raise NoCall
        while (yield from self._has_more(is_first=not seen)):
            key = yield from literals.key(text)
            if key in seen or (key in _ARGUMENTS and seen & {*_ARGUMENTS}):
                raise Malformed
            seen.add(key)
            if key == "function" and not is_nested and (yield from text.skip_space()) == "{":
                yield from self._object(call, is_nested=True)
            elif key in ("name", "function"):
                self._name(call, (yield from literals.whole_string(text)))
            elif key in _ARGUMENTS and call.name is not None:
                yield from self._arguments(text, call)
            elif key in _ARGUMENTS:
                early = yield from literals.whole_value(text)
            elif key in ("id", "type"):
                yield from literals.whole_value(text)
            else:
                raise Malformed if call.has_opening else NoCall
        if early:
            finished(self._arguments(TextCursor(early, End.TURN), call))

    def _has_more(self, *, is_first: bool) -> Wait[bool]:
        """The closing tag may stand in for the call's own last brace."""
        yield from self._text.skip_space()
        if (yield from self._text.sees(*self._form.after[-1:])):
            return False
        return (yield from literals.has_more(self._text, "}", is_first=is_first))

    def _arguments(self, text: TextCursor, call: Attempt) -> Wait[None]:
        if (yield from text.skip_space()) in literals.QUOTES:  # the object is in a string, as in OpenAI's protocol
            text = TextCursor((yield from literals.whole_string(text)).strip() or "{}", End.TURN)
            finished(self._members(text, call))
            if not finished(text.ends_turn()):
                raise Malformed
        elif not (yield from text.take("null", "None")):
            yield from self._members(text, call)

    def _members(self, text: TextCursor, call: Attempt) -> Wait[None]:
        if not (yield from text.take("{")):
            raise Malformed
        while (yield from literals.has_more(text, "}", is_first=not call.keys)):
            yield from self._member(text, call, (yield from literals.key(text)))

    def _member(self, text: TextCursor, call: Attempt, key: str, keywords: Keywords | None = None) -> Wait[None]:
        """A value whose type is not its schema's is converted, if it plainly stands for one that is."""
        call.add_key(key)
        types = set() if call.is_enforced else types_of(call.parameters, key)
        first = yield from text.skip_space()
        if types and "string" not in types and (yield from literals.sees_string(text, keywords)):
            call.add(literals.typed((yield from literals.whole_string(text, keywords)), types))
        elif (first.isdigit() or first == "-") and "string" in types:
            number = yield from literals.whole_value(text)
            call.add(number if type_of(json.loads(number)) in types else dumps(number))
        elif first.isalpha() and "string" in types and keywords and keywords.quote:  # Gemma leaves out the quotes
            call.add(literals.typed((yield from text.run(_BARE_STRING)).rstrip(), types | {"null"}))
        else:
            yield from literals.value(text, call.add, keywords)
