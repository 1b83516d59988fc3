"""The ways in which the log, its evidence, a question or an admin's change can fail."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class Mistake(Exception):
    """Something that the caller got wrong. `param` names the parameter at fault, so that a form can mark its field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class BadQuestion(Mistake):
    pass


class NotFound(Mistake):
    pass


class TooSlow(Exception):
    pass


@contextmanager
def blaming(param: str) -> Iterator[None]:
    """Blames `param` for any mistake that is found inside the block."""
    try:
        yield
    except Mistake as mistake:
        mistake.param = param
        raise


class DamagedFile(Exception):
    pass


class DamagedTree(Exception):
    def __init__(self, problem: str) -> None:
        super().__init__(f"The log's Merkle tree is damaged: {problem}.")


@contextmanager
def hashing_stored_rows() -> Iterator[None]:
    """SQLite lets someone put a value of any type in a row of the tree."""
    try:
        yield
    except (TypeError, ValueError, struct.error) as error:
        raise DamagedTree(f"one of its rows cannot be read ({error})") from error


UNTIL_ACCEPTED = (
    "It cannot know what happened since, so it serves nobody and removes nothing until you run "
    "`tenure audit accept-restore` with the same storage flags."
)


class NotTheOriginal(Exception):
    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason} {UNTIL_ACCEPTED}")


class BadStorage(Mistake):
    """The data directory or the checkpoints are not in a state that allows what was asked."""


class EvidenceLost(BadStorage):
    def __init__(self, problems: Sequence[str], parts: Sequence[str]) -> None:
        command = f"tenure audit accept-loss {' '.join(dict.fromkeys(parts))}"
        last_resort = (
            f"If that cannot be done, run `{command}` with the same storage flags. "
            "It records the loss in the log, and later answers say what it cost."
        )
        super().__init__("\n".join(["Evidence is missing.", *dict.fromkeys(problems), last_resort]))


class BadKey(Mistake):
    pass


class BadDatabaseUrl(Mistake):
    pass


class LogUnavailable(Exception):
    pass


class Fenced(Exception):
    """Another process has closed this chain."""


class OutOfReach(OSError):
    """A copy would lack a part of the evidence."""


class Unreadable(ValueError):
    """A stored document is not of the type, or not of a version, that was expected."""


def cause_of(error: BaseException) -> str:
    """Returns the first line of an error's message. That of a database is given without its SQL statement."""
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]
