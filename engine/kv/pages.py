"""A pool's ledger: who holds each page, in which generation, and how much of it is written."""

import heapq
import itertools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from tenure.engine.api import Holder
from tenure.engine.kv.recorder import Recorder
from tenure.engine.kv.tables import Holding, PageRef, PageTable

_MAP_PAGES = 2048


class PageState(StrEnum):
    FREE = "free"
    HELD = "held"
    CACHED = "cached"  # full, read-only, and held by any number of sharers
    RELEASED = "released"
    QUARANTINED = "quarantined"


_HELD = PageState.HELD  # G4 compares pages with this in every step, and looking up an enum's member is slow


@dataclass(slots=True)
class Page:
    state: PageState = PageState.FREE
    tenant: str | None = None
    owner: Holder | None = None  # who it was allocated to
    generation: int = 0
    index: int = 0  # the page's index in its owner's page table
    written: int = 0
    sharers: frozenset[Holder] = frozenset()


@dataclass(slots=True)
class CheckedTable:
    """The page table with which a holder last passed G4, and the indices in it whose pages have changed since."""

    table: PageTable
    tenant: str
    start: int
    changed: set[int]


class LedgerError(Exception):
    """The pool's bookkeeping is inconsistent, so the worker cannot go on."""


class PagePool:
    def __init__(self, pages: int, page_size: int, recorder: Recorder) -> None:
        self.page_size = page_size
        self.pages = [Page() for _ in range(pages)]
        self.census = Counter(dict.fromkeys(PageState, 0) | {PageState.FREE: pages})
        self.checked: dict[Holder, CheckedTable] = {}
        self._recorder = recorder
        self._free = list(range(pages))  # a min-heap: taking the lowest pages gives runs, which keep the log small
        self._held: dict[Holder, PageTable] = {}
        self._generation = 0

    @property
    def tokens(self) -> int:
        return len(self.pages) * self.page_size

    @property
    def usable_tokens(self) -> int:
        return self.tokens - self.census[PageState.QUARANTINED] * self.page_size

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def soon_free(self) -> int:
        """The free pages, plus the released pages that will be free once they are scrubbed."""
        return self.free + self.census[PageState.RELEASED]

    def free_outside(self, pages: Collection[int]) -> int:
        return self.free - sum(self.pages[page].state is PageState.FREE for page in pages)

    def runs(self) -> list[tuple[str, str | None, int]]:
        """Runs of (state, tenant, page count) in page order. A large pool is sampled. A free page has no tenant."""
        sample = self.pages[:: -(-len(self.pages) // _MAP_PAGES)]
        looks = ((p.state.value, None if p.state is PageState.FREE else p.tenant) for p in sample)
        return [(*look, len(list(run))) for look, run in itertools.groupby(looks)]

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def holds(self, holder: Holder, ref: PageRef) -> bool:
        number, generation = ref
        if not 0 <= number < len(self.pages):
            return False
        page = self.pages[number]
        holding = page.owner == holder if page.state is _HELD else holder in page.sharers
        return holding and page.generation == generation

    def holding(self, holder: Holder) -> Holding:
        """The holder's own pages by the ledger, which stays right even if a scheduler's table has gone wrong."""
        return Holding(holder, self._held.get(holder, ()))

    def full_pages(self, holder: Holder) -> dict[int, PageRef]:
        """The holder's own pages that are full, by their index in its page table."""
        pages = ((self.pages[ref.page], ref) for ref in self.holding(holder).table)
        return {page.index: ref for page, ref in pages if page.written == self.page_size}

    def extend(
        self, holder: Holder, tenant: str, table: PageTable, count: int, avoid: Collection[int] = ()
    ) -> PageTable:
        """Returns the table with `count` new pages. They get one new generation, so one record can log a whole run."""
        if count > (free := self.free_outside(avoid)):
            raise LedgerError(f"{count} pages were asked for, and {free} are free")
        self._generation += 1
        added = tuple(PageRef(page, self._generation) for page in self._take_free(count, avoid))
        for index, ref in enumerate(added, len(table)):
            self._note_change(self.pages[ref.page])
            self.pages[ref.page] = Page(PageState.HELD, tenant, holder, ref.generation, index)
        self.census[PageState.FREE] -= count
        self.census[PageState.HELD] += count
        self._held[holder] = self._held.get(holder, ()) + added
        self._recorder.allocated(holder, added)
        extended = table + added
        if (checked := self.checked.get(holder)) and checked.table is table:
            checked.table = extended
            checked.changed.update(range(len(table), len(extended)))
        return extended

    def mark_written(self, table: PageTable, start: int, end: int) -> None:
        """Marks positions `start` to `end` as written. If tentative slots are discarded, `end` is before the step's."""
        size = self.page_size
        for index in range(start // size, -(-end // size)):
            page = self.pages[table[index].page]
            page.written = size if end > (index + 1) * size else end - index * size
            self._note_change(page)

    def share(self, holder: Holder, table: PageTable) -> None:
        for ref in table:
            page = self.pages[ref.page]
            if (page.state, page.generation) != (PageState.CACHED, ref.generation):
                raise LedgerError(f"{holder} cannot share {ref}: it is {page}")
            page.sharers |= {holder}

    def unshare(self, holder: Holder, table: PageTable) -> None:
        """The holder leaves these pages to the cache, whether it shared them or wrote them."""
        left, own = set(table), self._held.pop(holder, ())
        self._move(Holding(holder, tuple(ref for ref in own if ref in left)), PageState.CACHED, PageState.HELD)
        if kept := tuple(ref for ref in own if ref not in left):
            self._held[holder] = kept
        for ref in table:
            self.pages[ref.page].sharers -= {holder}
        self.checked.pop(holder, None)
        self._recorder.unshared(holder, table)

    def release(self, holding: Holding) -> None:
        """Releases pages for scrubbing: either all of a holder's own pages, or cached pages that nobody shares."""
        self._move(holding, PageState.RELEASED, PageState.HELD, PageState.CACHED)
        if self._held.get(holding.holder) == holding.table:  # the writer of a cached page may still hold others
            del self._held[holding.holder]
        self.checked.pop(holding.holder, None)
        self._recorder.released(*holding)

    def quarantine(self, holding: Holding) -> None:
        self._move(holding, PageState.QUARANTINED, PageState.RELEASED)
        self._recorder.quarantined(*holding)

    def reclaim(self, holding: Holding) -> None:
        self._move(holding, PageState.FREE, PageState.RELEASED, PageState.QUARANTINED)
        for ref in holding.table:
            heapq.heappush(self._free, ref.page)

    def _take_free(self, count: int, avoid: Collection[int]) -> list[int]:
        taken, avoided = list[int](), list[int]()
        while len(taken) < count:
            page = heapq.heappop(self._free)
            (avoided if page in avoid else taken).append(page)
        for page in avoided:
            heapq.heappush(self._free, page)
        return taken

    def _move(self, holding: Holding, to: PageState, *allowed: PageState) -> None:
        for ref in holding.table:
            page = self.pages[ref.page]
            is_own = (page.owner, page.generation) == (holding.holder, ref.generation)
            if page.state not in allowed or page.sharers or not is_own:
                raise LedgerError(f"{holding.holder} cannot make {ref} {to}: it is {page}")
            self.census[page.state] -= 1
            self.census[to] += 1
            page.state = to
            self._note_change(page)

    def _note_change(self, page: Page) -> None:
        """Call this whenever a page's state or contents change, so that G4 checks it again for all who hold it."""
        for holder in (page.owner, *page.sharers) if page.sharers else (page.owner,):
            if holder and (checked := self.checked.get(holder)):
                checked.changed.add(page.index)
