"""A pool's ledger: who holds each page, in which generation, and how much of it is written."""

import heapq
import itertools
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import StrEnum

from tenure.engine.api import Adapter, Holder
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.kv.recorder import Recorder
from tenure.engine.kv.tables import AdapterWrite, Holding, PageRef, PageTable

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
    written: int = 0  # its slots that are written, or the tokens that its state sums up
    is_zero: bool = True  # it is known to hold nothing, as a state must when its sequence starts
    sharers: frozenset[Holder] = frozenset()
    adapter: Adapter | None = None  # in a pool of adapters, the one of which a step has written a part here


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
    def __init__(
        self, group: CacheGroup, index: int, pages: int, recorder: Recorder, generations: Iterator[int]
    ) -> None:
        """`index` is the group's place among the model's. A worker's pools share `generations`, so none repeats."""
        self.group = group
        self.index = index
        self.recorder = recorder
        self.pages = [Page() for _ in range(pages)]
        self.census = Counter(dict.fromkeys(PageState, 0) | {PageState.FREE: pages})
        self.checked: dict[Holder, CheckedTable] = {}
        self._free = list(range(pages))  # a min-heap: taking the lowest pages gives runs, which keep the log small
        self._held: dict[Holder, tuple[PageRef, ...]] = {}  # the own pages of each holder that has not left
        self._generations = generations

    @property
    def usable(self) -> int:
        return len(self.pages) - self.census[PageState.QUARANTINED]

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

    def holds(self, holder: Holder, ref: PageRef) -> bool:
        number, generation = ref
        if not 0 <= number < len(self.pages):
            return False
        page = self.pages[number]
        holding = page.owner == holder if page.state is _HELD else holder in page.sharers
        return holding and page.generation == generation

    def full_pages(self, holder: Holder) -> dict[int, PageRef]:
        """The holder's own pages that could be cached, by the index of the page of tokens that each ends with."""
        size, pages = self.group.page_size, [(self.pages[ref.page], ref) for ref in self._held.get(holder, ())]
        if self.group.is_state:
            return {page.written // size - 1: ref for page, ref in pages if page.written and not page.written % size}
        return {page.index: ref for page, ref in pages if page.written == size}

    def extend(
        self, holder: Holder, tenant: str, table: PageTable, count: int, avoid: Collection[int] = ()
    ) -> PageTable:
        """Returns the table with `count` new pages. They get one new generation, so one record can log a whole run."""
        if not count:
            return table
        if count > (free := self.free_outside(avoid)):
            raise LedgerError(f"{count} pages were asked for, and {free} are free")
        generation = next(self._generations)
        added = tuple(PageRef(page, generation) for page in self._take_free(count, avoid))
        for index, ref in enumerate(added, table.stop):
            self._note_change(old := self.pages[ref.page])
            self.pages[ref.page] = Page(PageState.HELD, tenant, holder, ref.generation, index, is_zero=old.is_zero)
        self.census[PageState.FREE] -= count
        self.census[PageState.HELD] += count
        self._held[holder] = self._held.get(holder, ()) + added
        self.recorder.allocated(holder, added)
        extended = PageTable(table.pages + added, table.first)
        if (checked := self.checked.get(holder)) and checked.table is table:
            checked.table = extended
            checked.changed.update(range(table.stop, extended.stop))
        return extended

    def mark_written(self, table: PageTable, start: int, end: int) -> None:
        """Marks positions `start` to `end` as written. If tentative slots are discarded, `end` is before the step's."""
        if self.group.is_state:
            page = self.pages[table[0].page]
            page.written, page.is_zero = end, False
            return
        size = self.group.page_size
        for index in range(start // size, -(-end // size)):
            page = self.pages[table[index].page]
            page.written = size if end > (index + 1) * size else end - index * size
            self._note_change(page)

    def mark_copied(self, source: PageRef, target: PageRef) -> None:
        copy = self.pages[target.page]
        copy.written, copy.is_zero = self.pages[source.page].written, False

    def mark_loaded(self, write: AdapterWrite) -> None:
        """This follows what a step really did, so G4 knows what a page holds whoever it was meant for."""
        page = self.pages[write.ref.page]
        page.adapter, page.index = write.adapter, write.part

    def mark_zeroed(self, holding: Holding) -> None:
        """This follows what a step really did, and not what the scrubber says, so G4 can refuse a stale state."""
        for ref in holding.pages:
            self.pages[ref.page].is_zero = True
            self.pages[ref.page].adapter = None

    def allocate_cached(self, holder: Holder, tenant: str, count: int) -> Holding:
        """New pages that may outlive their holder, and that it can only share like any other."""
        self.extend(holder, tenant, PageTable(), count)
        self._move(holding := self.take_all(holder), PageState.CACHED, PageState.HELD)
        return holding

    def share(self, holder: Holder, pages: Collection[PageRef]) -> None:
        for ref in pages:
            page = self.pages[ref.page]
            if (page.state, page.generation) != (PageState.CACHED, ref.generation):
                raise LedgerError(f"{holder} cannot share {ref}: it is {page}")
            page.sharers |= {holder}

    def unshare(self, holding: Holding) -> None:
        """The holder leaves these pages to the cache, whether it shared them or wrote them."""
        holder, left = holding.holder, set(holding.pages)
        own = self._held.get(holder, ())
        self._move(holding._replace(pages=tuple(ref for ref in own if ref in left)), PageState.CACHED, PageState.HELD)
        self._held[holder] = tuple(ref for ref in own if ref not in left)
        for ref in holding.pages:
            self.pages[ref.page].sharers -= {holder}
        self.checked.pop(holder, None)
        self.recorder.unshared(holding)

    def take_before(self, holder: Holder, index: int) -> Holding:
        """Takes from a holder its own pages before that index of its table. The caller must have them released."""
        own = self._held.get(holder, ())
        taken = tuple(itertools.takewhile(lambda ref: self.pages[ref.page].index < index, own))
        self._held[holder] = own[len(taken) :]
        return Holding(holder, self.index, taken, goes_on=True)

    def take_all(self, holder: Holder) -> Holding:
        """Takes all of a holder's own pages, by the ledger, which stays right even if its table has gone wrong."""
        return Holding(holder, self.index, self._held.pop(holder, ()))

    def evicted(self, writer: Holder, pages: Collection[PageRef]) -> Holding:
        """Cached pages that are to be released. Their writer may still be running."""
        return Holding(writer, self.index, tuple(sorted(pages)), goes_on=writer in self._held)

    def release(self, holding: Holding) -> None:
        """Releases pages for scrubbing: either a holder's own pages, or cached pages that nobody shares."""
        self._move(holding, PageState.RELEASED, PageState.HELD, PageState.CACHED)
        for ref in holding.pages:
            self.pages[ref.page].is_zero = False
        self.checked.pop(holding.holder, None)
        self.recorder.released(holding)

    def quarantine(self, holding: Holding) -> None:
        self._move(holding, PageState.QUARANTINED, PageState.RELEASED)
        self.recorder.quarantined(holding)

    def reclaim(self, holding: Holding) -> None:
        self._move(holding, PageState.FREE, PageState.RELEASED, PageState.QUARANTINED)
        for ref in holding.pages:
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
        for ref in holding.pages:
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
