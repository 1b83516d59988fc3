"""Why a schema is refused, and where in it the cause lies."""

import time
from dataclasses import dataclass

from tenure.gateway.errors import ApiError

MAX_STEPS = 1_000_000  # for all the schemas of one request. A step takes a few microseconds.
MAX_CPU_SECONDS = 3  # for what steps do not count well, such as the time spent inside llguidance


@dataclass(frozen=True, eq=False)
class Pointer:
    """A JSON pointer. It is spelled out only for a message, since a schema can have many long ones."""

    parent: "Pointer | None" = None
    key: str = "#"

    def __truediv__(self, key: str | int) -> "Pointer":
        return Pointer(self, str(key))

    def __str__(self) -> str:
        keys, pointer = [self.key], self
        while pointer.parent:
            keys.append((pointer := pointer.parent).key)
        return "/".join(key[:100].replace("~", "~0").replace("/", "~1") for key in reversed(keys))


class Unenforceable(Exception):
    """The pointer's last key is the keyword that cannot be enforced."""

    def __init__(self, keyword: Pointer, problem: str) -> None:
        super().__init__(f"`{keyword.key}` at {keyword} {problem}")


class TooComplex(Exception):
    pass


def unenforceable(subject: str, problem: object) -> ApiError:
    return ApiError(400, "unsupported_schema", f"{subject} cannot be enforced: {problem}")


class Budget:
    """Bounds the work that one request's schemas can cause."""

    def __init__(self, most: int = MAX_STEPS) -> None:
        self._most = most
        self.steps = self._next_check = 0
        self._deadline = time.thread_time() + MAX_CPU_SECONDS

    def spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps >= self._next_check:
            self._next_check = self.steps + 100
            if self.steps > self._most or time.thread_time() > self._deadline:
                raise TooComplex
