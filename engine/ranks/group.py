"""The first rank's side of a group. It has no I/O or clock, so the simulator drives the same code.

The first rank *leads*: it is the process that runs the scheduler and writes the log. It passes each command on to the
*followers*, and obeys it too. A group has no partial failure. If any rank dies, hangs or does something else than the
others, the group fails for good, and the step that was running is never applied. So none of its tokens leaves, and none
of its pages is freed.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

PATIENCE_SECONDS = 20  # without one exchange between the ranks, in the middle of a step


class GroupFailed(Exception):
    """Its message names ranks and causes, never content."""


class Command(NamedTuple):
    method: str  # of `Rank`
    arguments: tuple[Any, ...]
    wants_answer: bool


class FollowingRank(Protocol):
    def send(self, command: Command) -> None: ...

    def receive(self) -> Any:
        """The answer to a command. This and `send` raise EOFError or ConnectionError once the rank has ended."""

    def ending(self) -> str | None:
        """None while it lives. Otherwise what happened to it, or "" if it only ended because another rank did."""

    def kill(self) -> None: ...


@dataclass(slots=True)
class Handle:
    """How the ranks know something of which each has its own: a model, a pool or a page table."""

    key: int
    sent: int = 0  # for a page table, how many of its pages they have


class RankGroup:
    def __init__(self, leader: object, followers: Sequence[FollowingRank], exchanges: Callable[[], int]) -> None:
        """`exchanges` counts the leader's exchanges with the other ranks, which show that a long step is moving."""
        self.size = 1 + len(followers)
        self.digests: Sequence[str] = ()  # of all that each rank had done to its pages by the end of the latest step
        self.failure: str | None = None
        self._leader, self._followers, self._exchanges = leader, followers, exchanges
        self._handles: dict[int, Handle] = {}
        self._keys, self._unused = itertools.count(), deque[int]()
        self._commands, self._is_waiting = 0, False
        self._progress, self._stalled_seconds = (0, 0), 0

    def new_key(self) -> int:
        return next(self._keys)

    def handle(self, thing: object, key: int | None = None) -> Handle:
        """The ranks drop what they hold under the handle's key once `thing` is gone."""
        if id(thing) not in self._handles:
            self._handles[id(thing)] = Handle(self.new_key() if key is None else key)
            weakref.finalize(thing, _release, self._handles, self._unused, id(thing))
        return self._handles[id(thing)]

    def tell(self, method: str, *arguments: object) -> Any:
        """Returns the leader's result, without waiting for the others."""
        return self.tell_each(method, [arguments] * self.size)

    def tell_each(self, method: str, by_rank: Sequence[tuple[Any, ...]], *, wants_answer: bool = False) -> Any:
        if unused := [self._unused.popleft() for _ in range(len(self._unused))]:
            self.tell("forget", unused)
        with self._all_or_none():
            self._commands, self._is_waiting = self._commands + 1, True
            for follower, arguments in zip(self._followers, by_rank[1:], strict=True):
                follower.send(Command(method, arguments, wants_answer))
            return getattr(self._leader, method)(*by_rank[0])

    def ask(self, method: str, *arguments: object) -> list[Any]:
        """Returns every rank's result."""
        own = self.tell_each(method, [arguments] * self.size, wants_answer=True)
        with self._all_or_none():
            answers = [own, *(follower.receive() for follower in self._followers)]
        self._is_waiting = False
        return answers

    def require_agreement(self) -> None:
        """The ledger and the log follow the leader's steps, so they are true of a group only if all did the same."""
        if odd := [rank for rank, digest in enumerate(self.digests) if digest != self.digests[0]]:
            self.fail(f"rank {odd[0]} fell out of step with rank 0")

    def tick(self) -> None:
        """Call this once a second, from another thread than the one that runs the steps."""
        progress = self._commands, self._exchanges()
        self._stalled_seconds = self._stalled_seconds + 1 if self._is_waiting and progress == self._progress else 0
        self._progress = progress
        if self.failure or any(follower.ending() is not None for follower in self._followers):
            self.fail("a rank ended")
        if self._stalled_seconds >= PATIENCE_SECONDS:
            self.fail(f"a rank hung for {PATIENCE_SECONDS} s")

    def fail(self, cause: str) -> NoReturn:
        """A follower's own ending says more than `cause` does, so that is given if there is one."""
        endings = (f"rank {n} {ending}" for n, one in enumerate(self._followers, 1) if (ending := one.ending()))
        self.close(self.failure or next(endings, cause))
        raise GroupFailed(f"a group of {self.size} ranks failed: {self.failure}")

    def close(self, cause: str = "it was closed") -> None:
        """Killing the followers also frees the leader, if it is waiting for one of them."""
        self.failure = self.failure or cause
        for follower in self._followers:
            follower.kill()

    @contextmanager
    def _all_or_none(self) -> Iterator[None]:
        """A command that stops halfway leaves the ranks out of step, so the group cannot go on."""
        if self.failure:
            self.fail(self.failure)
        try:
            yield
        except (ConnectionError, EOFError):
            self.fail("the ranks lost touch with each other")
        except BaseException as error:
            self.close(f"rank 0 raised {type(error).__name__}")
            raise


def _release(handles: dict[int, Handle], unused: deque[int], address: int) -> None:
    unused.append(handles.pop(address).key)
