"""How a check can end."""

from collections.abc import Awaitable, Callable
from enum import StrEnum, auto
from typing import NamedTuple


class ResultKind(StrEnum):
    """From the gravest to the mildest."""

    LEAK = auto()
    SHARED_CACHE = auto()
    SUSPECTED_SHARED_CACHE = auto()  # the only evidence is timing
    PROMPT_NOT_READ = auto()
    NOT_REFUSED = auto()
    BAD_RECEIPT = auto()
    NONDETERMINISM = auto()  # the output moved, and nothing shows that it depends on another request's content
    ERROR = auto()
    PASSED = auto()


class Result(NamedTuple):
    kind: ResultKind = ResultKind.PASSED
    detail: str = ""


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str
    kind: ResultKind


class CheckFailed(Exception):
    def __init__(self, detail: str, kind: ResultKind = ResultKind.ERROR) -> None:
        super().__init__(detail)
        self.kind = kind


class Untested(Exception):
    """The check reached no conclusion. The message is a whole sentence that says what went untested, and why."""


Check = Callable[[], Awaitable[Result]]
