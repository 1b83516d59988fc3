"""Reads what a format puts around a call's name and arguments."""

import re

from tenure.gateway.chat.formats.description import ChatFormat
from tenure.gateway.chat.parsing.cursor import TextCursor, Wait, run_without

_ID = re.compile(r"\w*")
_LEFT_OVER = re.compile(r"[\s}\]]*")


class Tags:
    def __init__(self, text: TextCursor, form: ChatFormat) -> None:
        self.text, self.form = text, form
        ends = [piece[0] for piece in (*(form.after_name or ())[:1], *(form.keywords or ())[:1]) if piece.strip()]
        self._name = run_without([*"\n<>[{`", *ends])

    def opening(self) -> Wait[bool]:
        """Takes an opening tag, and what the format puts between that and the name."""
        if not (opening := (yield from self.text.take(*self.form.openings))):
            return False
        yield from self.text.take_layout(self.form.after_opening(opening))
        if self.form.after:
            yield from self.text.take_spaced("```json")
        return True

    def sees_opening(self) -> Wait[bool]:
        yield from self.text.skip_space()
        return bool((yield from self.text.sees(*self.form.openings)))

    def sees_end_of_name(self) -> Wait[bool]:
        form = self.form
        tags = *(form.after_name or ()), *(form.pairs or ())[:1], *form.after
        yield from self.text.skip_space()
        return bool((yield from self.text.sees(*filter(str.strip, tags))))

    def name(self) -> Wait[str]:
        """Takes a name, and what the format puts between that and the arguments."""
        yield from self.text.skip_space()
        yield from self.text.take(*self.form.name_prefixes)
        name = yield from self.text.run(self._name)
        if (yield from self.text.take(self.form.id_tag)):
            yield from self.text.run(_ID)
        if self.form.after_name:
            yield from self.text.take_layout(self.form.after_name)
        return name.strip()

    def closing(self, *, is_expected: bool, is_object: bool = False) -> Wait[bool]:
        """Whether the call ends here. Without its closing tag, it does only before the turn's end or another call."""
        text, after = self.text, self.form.after
        if not after:
            return True
        if is_expected and (is_object or self.form.keywords):
            yield from text.run(_LEFT_OVER)
            if "```" not in after and (yield from text.take("```")):
                is_expected = False
        taken = yield from text.take_layout(after)
        if after[-1] in taken:
            return True
        if not (is_expected or taken):
            return False
        if (yield from text.ends_turn()) or (yield from self.sees_opening()):
            return True
        return is_object and bool((yield from text.sees(",", "{")))
