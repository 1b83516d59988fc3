"""What holds a tier's bytes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from tenure.engine.kv.tables import PageRef
from tenure.engine.kv.transfer import PageFrame


class Place(NamedTuple):
    pool: int  # as the log numbers it
    ref: PageRef


class StoredFrame(NamedTuple):
    """The frame in which a page left the prefill pool. Its checksum is checked when it comes back (G3)."""

    place: Place
    frame: PageFrame


class Store(Protocol):
    """No method waits or raises. Each calls `done` later, on the event loop, with a result for each page.

    Writes and erasures are done in the order in which they were asked for, so a tier never outgrows its size. Reads
    have a thread of their own, so a prompt does not wait behind the pages that it has pushed out.
    """

    capacity: float  # the most bytes that it can hold now, which a disk that fills up makes less than the tier's size

    def write(self, frames: Sequence[StoredFrame], done: Callable[[list[bool]], None]) -> None: ...

    def read(self, places: Sequence[Place], done: Callable[[list[StoredFrame | None]], None]) -> None:
        """The result is None for a page that is missing or damaged."""

    def erase(self, places: Sequence[Place], done: Callable[[list[bool]], None]) -> None:
        """The result is True once nothing of the page is left."""

    def close(self) -> None:
        """No `done` is called after this."""
