"""A place in a text that is still arriving."""

import re
from collections.abc import Callable, Generator, Iterable
from enum import Enum, auto
from typing import TypeVar

T = TypeVar("T")
Wait = Generator[None, None, T]  # it yields whenever it needs more text, and returns a T
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class End(Enum):
    TURN = auto()  # the model ended its turn
    CUT = auto()  # anything else ended the text


class Malformed(Exception):
    """The text is not what was being read, or it ends too soon."""


class TextCursor:
    def __init__(self, data: str = "", end: End | None = None) -> None:
        self.data, self.end, self.at = data, end, 0

    def peek(self) -> Wait[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.data) and not self.end:
            yield
        return self.data[self.at : self.at + 1]

    def character(self) -> Wait[str]:
        if not (character := (yield from self.peek())):
            raise Malformed
        self.at += 1
        return character

    def sees(self, *literals: str) -> Wait[str]:
        """The first of the literals that comes next, or nothing."""
        for literal in filter(None, literals):
            while not self.end and len(self.data) - self.at < len(literal) and literal.startswith(self.data[self.at :]):
                yield
            if self.data.startswith(literal, self.at):
                return literal
        return ""

    def take(self, *literals: str) -> Wait[str]:
        literal = yield from self.sees(*literals)
        self.at += len(literal)
        return literal

    def run(self, pattern: re.Pattern[str], sink: Sink | None = None) -> Wait[str]:
        """Takes a run of the characters that the pattern repeats. The sink is given each piece as it arrives."""
        start = self.at
        while True:
            if (match := pattern.match(self.data, self.at)) and match.end() > self.at:
                self.at = match.end()
                if sink:
                    sink(match[0])
            if self.at < len(self.data) or self.end:
                return self.data[start : self.at]
            yield

    def skip_space(self) -> Wait[str]:
        """Returns the character after it."""
        yield from self.run(_SPACE)
        return self.data[self.at : self.at + 1]

    def take_spaced(self, *literals: str) -> Wait[str]:
        yield from self.skip_space()
        return (yield from self.take(*literals))

    def take_layout(self, layout: Iterable[str]) -> Wait[list[str]]:
        """Takes whichever of its pieces are there, in order, and returns those."""
        taken = []
        for piece in filter(str.strip, layout):
            if (yield from self.take_spaced(piece)):
                taken.append(piece)
        return taken

    def ends_turn(self) -> Wait[bool]:
        return not (yield from self.skip_space()) and self.end is End.TURN


def finished(reader: Wait[T]) -> T:
    """The result of a reader whose cursor has all of its text."""
    try:
        next(reader)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise ValueError("The reader is waiting for more text.")


def run_without(characters: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(''.join(sorted(set(characters))))}]*")
