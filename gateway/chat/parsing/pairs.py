"""Reads arguments that are written as keys and unquoted values between tags.

Nothing in such a value is escaped, so a closing tag ends it only if the call could go on, or end, from there.
"""

from dataclasses import dataclass

from tenure.gateway.chat.formats.description import Pairs
from tenure.gateway.chat.formats.value_types import is_free_text, properties_of, types_of
from tenure.gateway.chat.parsing import literals
from tenure.gateway.chat.parsing.attempt import Attempt
from tenure.gateway.chat.parsing.cursor import End, Malformed, Wait, run_without
from tenure.gateway.chat.parsing.tags import Tags

_LONGEST_SCALAR = 64  # a longer value is no number, boolean or null


@dataclass
class _Value:
    """One value, and the calls and pairs that it has begun to quote."""

    call: Attempt
    types: set[str]
    start: int
    sent: int  # how far it has been added to the call
    quoted_calls: int = 0
    quoted_pairs: int = 0
    next_pair: int | None = None  # where another argument begins, if this one's closing tag turns out to be left out


class PairReader:
    def __init__(self, tags: Tags, pairs: Pairs, *, looks_ahead: bool) -> None:
        """A reader that `looks_ahead` waits beyond a call's end. One that tells a grammar where calls begin cannot."""
        self._tags, self._text, self._pairs, self._looks_ahead = tags, tags.text, pairs, looks_ahead
        self._key_text = run_without("\n<>" + pairs.key_closing[0])
        self._before_name = tags.form.before[-1]
        self._plain = run_without(tag[0] for tag in (pairs.key_opening, pairs.value_closing, self._before_name))

    def begins(self) -> Wait[bool]:
        yield from self._text.skip_space()
        return bool((yield from self._text.sees(self._pairs.key_opening)))

    def read(self, call: Attempt) -> Wait[None]:
        text, pairs = self._text, self._pairs
        while (yield from self.begins()):
            if (found := (yield from self._key())) is None:
                raise Malformed
            key, opening = found
            call.add_key(key)
            yield from text.take(pairs.padding)
            if not call.is_enforced:
                yield from self._value(_Value(call, self._types(call, key, opening), text.at, text.at))
            elif is_free_text(properties_of(call.parameters).get(key), pairs.value_closing):
                yield from self._value(_Value(call, {"string"}, text.at, text.at))
            else:
                yield from literals.value(text, call.add)
                if not (yield from text.take_spaced(pairs.value_closing)):
                    raise Malformed

    def _types(self, call: Attempt, key: str, opening: str) -> set[str]:
        """Where a value's opening says whether it is a string, that decides whatever the schema leaves open."""
        types = types_of(call.parameters, key)
        if not (self._pairs.json_opening and opening):
            return types
        if opening == self._pairs.json_opening:
            return types - {"string"} or types
        return {"string"} if "string" in types or not types else types

    def _key(self) -> Wait[tuple[str, str] | None]:
        """Takes all from a key's opening to its value, and returns the key and the value's opening."""
        text, pairs = self._text, self._pairs
        text.at += len(pairs.key_opening)
        key = yield from text.run(self._key_text)
        if pairs.json_opening and (yield from text.take('">')):  # it does not say whether the value is a string
            return key.strip(), ""
        if not (yield from text.take_spaced(pairs.key_closing)):
            return None
        opening = (yield from text.take_spaced(pairs.value_opening, pairs.json_opening)) if pairs.value_opening else ""
        return (key.strip(), opening) if opening or not pairs.value_opening else None

    def _value(self, value: _Value) -> Wait[None]:
        text, pairs = self._text, self._pairs
        while True:
            yield from text.run(self._plain, lambda _: self._stream(value))
            here = text.at
            if (yield from text.take(pairs.value_closing)):
                is_end = value.call.is_enforced or (yield from self._is_end(value))
                text.at = here + len(pairs.value_closing)
                if is_end:
                    break
                value.quoted_pairs = max(0, value.quoted_pairs - 1)
            elif (yield from text.sees(pairs.key_opening)):
                if not value.quoted_pairs:
                    value.next_pair = here if (yield from self._may_be_next_pair(value)) else None
                text.at = here + len(pairs.key_opening)
                value.quoted_pairs += 1
            else:
                value.quoted_calls += yield from self._sees_call()
                yield from text.character()
        if value.quoted_pairs and value.next_pair:  # the closing tag was that pair's, so this value lacks its own
            text.at = here = value.next_pair
        rest = text.data[value.sent : here].removesuffix(pairs.padding)
        is_streamed = value.sent > value.start
        value.call.add(f'{literals.escaped(rest)}"' if is_streamed else literals.typed(rest, value.types))

    def _may_be_next_pair(self, value: _Value) -> Wait[bool]:
        """Whether a line begins here with another of the tool's own arguments. It moves the cursor."""
        call = value.call
        begins_line = self._pairs.padding and self._text.data.endswith(self._pairs.padding, 0, self._text.at)
        if call.is_enforced or value.quoted_calls or not begins_line:
            return False
        key, _ = (yield from self._key()) or (None, None)
        return key in properties_of(call.parameters) and key not in call.keys

    def _stream(self, value: _Value) -> None:
        """Adds the value so far to its call, once it can only be a string."""
        text = self._text
        if value.quoted_pairs and value.next_pair:
            return
        if text.at - value.start > _LONGEST_SCALAR and value.types & {"string", "array", "object"} == {"string"}:
            piece = text.data[value.sent : text.at].removesuffix(self._pairs.padding)
            value.call.add('"' * (value.sent == value.start) + literals.escaped(piece))
            value.sent += len(piece)

    def _is_end(self, value: _Value) -> Wait[bool]:
        """Whether the closing tag that was just taken is the value's own. It moves the cursor."""
        text, call = self._text, value.call
        if (yield from self.begins()):
            key, _ = (yield from self._key()) or (None, None)
            is_plausible = key in properties_of(call.parameters) or not value.quoted_pairs
            return key is not None and key not in call.keys and is_plausible and not value.quoted_calls
        if (yield from text.ends_turn()):
            return not value.quoted_calls
        if not (yield from self._tags.closing(is_expected=False)):
            return False
        yield from text.take_layout(self._tags.form.after_all)
        if value.quoted_calls:
            value.quoted_calls -= 1
            return (yield from text.ends_turn())
        return not self._looks_ahead or not (yield from self._goes_on())

    def _goes_on(self) -> Wait[bool]:
        """Whether what follows a call's apparent end is more of its value. That would be closed once more."""
        text = self._text
        is_prose = not (yield from self._tags.sees_opening()) and bool((yield from text.peek()))
        while True:
            yield from text.run(self._plain)
            if not (yield from text.peek()):
                return is_prose and text.end is End.CUT
            if (yield from text.sees(self._pairs.value_closing)):
                return True
            if (yield from self._sees_call()):
                return False
            text.at += 1

    def _sees_call(self) -> Wait[bool]:
        """Whether a call with arguments begins here."""
        text, here = self._text, self._text.at
        found = (yield from text.take(self._before_name)) and (yield from self._tags.name())
        is_call = bool(found) and (yield from self.begins()) and (yield from self._key()) is not None
        text.at = here
        return is_call
