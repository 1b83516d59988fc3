"""Page tables, and what a step does through them. Wherever `group` is a number, it counts the model's cache groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tenure.engine.api import Adapter, Holder


class PageRef(NamedTuple):
    page: int
    generation: int


@dataclass(frozen=True, slots=True)
class PageTable:
    """A sequence's pages in one cache group. Index 0 is the page of position 0, even after that has been released."""

    pages: tuple[PageRef, ...] = ()
    first: int = 0  # the index of the first of `pages`
    stop: int = field(init=False)  # one past the index of the last

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", self.first + len(self.pages))

    def __getitem__(self, index: int) -> PageRef:
        if index < self.first:
            raise IndexError(f"page {index} of the table has been released")
        return self.pages[index - self.first]

    def between(self, first: int, stop: int) -> tuple[PageRef, ...]:
        return self.pages[max(0, first - self.first) : max(0, stop - self.first)]

    def from_page(self, first: int) -> "PageTable":
        return self if first <= self.first else PageTable(self.pages[first - self.first :], first)

    def continues(self, earlier: "PageTable") -> bool:
        """Whether this is the earlier table, but for pages that it has lost at its start or gained at its end."""
        kept = earlier.between(self.first, earlier.stop)
        return earlier.first <= self.first <= earlier.stop and self.pages[: len(kept)] == kept


PageTables = tuple[PageTable, ...]  # one for each cache group


@dataclass(slots=True)
class Access:
    """The slots that one sequence touches in one step. G4 checks this, the executor runs it, and the recorder logs it.

    In each cache group, the step writes the positions from `start` up to `end`, and reads all that the group's rule
    allows. That holds with sparse attention too, because the keys that it picks would betray content (A5).
    """

    holder: Holder
    tenant: str
    tables: PageTables
    start: int
    end: int
    # How many of the last positions hold speculative tokens. The next step may begin at any of them and rewrite them.
    tentative: int = field(default=0, kw_only=True)
    adapter: Adapter | None = field(default=None, kw_only=True)  # the one that the request asked for
    adapter_pages: tuple[PageRef, ...] = field(default=(), kw_only=True)  # those that the step reads, in order


class Holding(NamedTuple):
    """Some pages of one pool, and the holder that they were allocated to or shared with."""

    holder: Holder
    group: int
    pages: tuple[PageRef, ...]
    goes_on: bool = False  # the holder is giving these pages up, and keeps others


class Move(NamedTuple):
    """The first `slots` slots of a page were copied out to a transfer, or in from one."""

    holder: Holder
    group: int
    ref: PageRef
    slots: int
    position: int
    transfer: int
    sent_position: int | None = None  # the position that an arriving frame claimed to hold


class StateCopy(NamedTuple):
    """Takes a snapshot of a sequence's state, or starts the sequence from one."""

    holder: Holder
    group: int
    source: PageRef
    target: PageRef
    tokens: int  # how many the state sums up


class AdapterWrite(NamedTuple):
    """One page of an adapter is put in its place."""

    holder: Holder  # the first that wanted the adapter, to which its pages were allocated
    ref: PageRef
    adapter: Adapter
    part: int  # the page's index in the adapter


class StepFacts(NamedTuple):
    """What a step did, in the order in which it did it."""

    scrubbed: Sequence[Holding] = ()
    received: Sequence[Move] = ()
    copied: Sequence[StateCopy] = ()
    accessed: Sequence[Access] = ()
    sent: Sequence[Move] = ()
    rejected: Mapping[Holder, int] = {}  # how many of an access's last positions hold drafts that were not kept
    ranks: Sequence[str] = ()  # if there are several: each one's own digest of all that it has done to its pages
    unscrubbed: Sequence[Holding] = ()  # states that were to be zeroed, and still hold something
    loaded: Sequence[AdapterWrite] = ()  # these were written right after the scrubs
    offloaded: Sequence[Move] = ()  # copied out to a tier, before all of the above
