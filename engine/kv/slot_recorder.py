"""The recorder of a pool that has a slot for each position.

Logging each read of each step would make the log grow with the square of the context. Instead, only a sequence's first
step logs what it reads. After that, an OPEN record says that steps write some more slots, and read them together with
the earlier ones that the rule demands. While steps are small, one OPEN covers the rest of a page in advance.

The recorder checks every executed step against what it has logged. If a step does anything else, or anyone else touches
a page that is being read, it cuts the OPEN short and logs all the reads again. So a reader of the log can take each
record as one event.

The slot of a rejected draft is normally written again by the next step, so it needs no record. It is logged as a
DISCARD only if it stays as it is: when its sequence ends, or when a faulty step passes over it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tenure.engine.api import Holder
from tenure.engine.audit.records.facts import Journal, Kind, PageFact
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.kv.recorder import Recorder, runs_of
from tenure.engine.kv.tables import Access, Holding, PageRef, PageTable


@dataclass(eq=False)
class _Reader:
    """What the log already says that a holder reads."""

    holder: Holder
    table: PageTable = field(default_factory=PageTable)
    length: int = 0  # the furthest position that it has written and read
    certain: int = 0  # the last step's positions from this one on were tentative
    rejected: range = range(0)  # the positions whose slots still hold rejected drafts
    current: bool = False  # none of the slots that the holder reads has changed since its reads were logged
    opened: tuple[int, PageFact] | None = None  # the seq and fact of an OPEN whose slots are not all written yet
    seq: int = 0
    pages: set[int] = field(default_factory=set)


class SlotRecorder(Recorder):
    def __init__(self, journal: Journal, group: CacheGroup, *, index: int, pool: int) -> None:
        super().__init__(journal, group, index=index, pool=pool)
        self._readers: dict[Holder, _Reader] = {}
        self._readers_of: defaultdict[int, list[_Reader]] = defaultdict(list)

    def evidence(self, holder: Holder) -> int:
        reader = self._readers.get(holder)
        return reader.seq if reader else self._journal.last_seq

    def _let_go(self, holding: Holding) -> None:
        if not (reader := self._readers.get(holding.holder)):
            return
        if holding.goes_on:  # scrubbing the pages behind its window must not have the whole window logged again
            table, gone = reader.table, set(holding.pages)
            first = next((index for index, ref in enumerate(table.pages, table.first) if ref not in gone), table.stop)
            self._watch(reader, table.from_page(first))
            return
        del self._readers[holding.holder]
        self._cut(reader)
        self._discard(reader, reader.rejected)
        self._watch(reader, PageTable())

    def _accesses(self, accesses: Sequence[Access], rejected: Mapping[Holder, int]) -> None:
        """Logs all writes before any read, because in each layer the kernels write every row before any row reads."""
        size, steps = self._page_size, [(self._follow(access), access) for access in accesses]
        overwritten: set[_Reader] = set()
        for reader, access in steps:
            for page, _ in reader.table.between(access.start // size, (access.end - 1) // size + 1):
                if len(self._readers_of[page]) > 1:  # another sequence reads the page that this one writes
                    others = [other for other in self._readers_of[page] if other is not reader]
                    self._interrupt(others)
                    overwritten.update(others)
        for reader, access in steps:
            self._write(reader, access)
            if reader.rejected or rejected:
                count = rejected.get(access.holder, 0)
                reader.rejected = range(access.end - count, max(reader.rejected.stop, access.end if count else 0))
        for reader, access in steps:
            if not reader.current:
                self._settle(reader.table.pages)
                reader.seq = self._slots(Kind.READ, reader, self._group.first_read(access.start), reader.length)
                # If another row wrote over this reader's pages, log its next read too. By then that row's reads are
                # logged.
                reader.current = reader not in overwritten

    def _follow(self, access: Access) -> _Reader:
        """Returns the holder's reader, marked as not current if this access departs from what the log says of it."""
        holder, table = access.holder, access.tables[self._index]
        reader = self._readers.get(holder) or self._readers.setdefault(holder, _Reader(holder))
        if reader.rejected and access.start > reader.rejected.start:
            self._cut(reader)
            self._discard(reader, reader.rejected[: access.start - reader.rejected.start])
            reader.current = False
        if table is not reader.table:
            reader.current &= self._watch(reader, table)
        if table.first and table.first * self._page_size > self._group.first_read(access.start):
            reader.current = False  # the step leaves out positions that an OPEN would say that it read
        # A page that is in a table twice would change under its own reader.
        reader.current &= reader.certain <= access.start <= reader.length and len(reader.pages) == len(table.pages)
        return reader

    def _write(self, reader: _Reader, access: Access) -> None:
        size, end = self._page_size, access.end
        reader.certain = end - access.tentative
        if not reader.current:
            self._cut(reader)
            self._slots(Kind.WRITE, reader, access.start, end)
            reader.length = end
            return
        logged = reader.length + (-reader.length % size if reader.opened else 0)
        if end >= logged:
            reader.opened = None
        if end > logged:
            # More steps in the same page are likely after a small or tentative one, so the OPEN runs to the page's end.
            last_page = end - end % size if access.tentative or end - access.start < size else end
            if last_page > logged:
                reader.seq = self._slots(Kind.OPEN, reader, logged, last_page)
            if last_page < end:
                index, slot = divmod(position := max(logged, last_page), size)
                fact = self._fact(Kind.OPEN, reader.holder, reader.table[index], 1, slot, size - slot, position)
                reader.seq = self._journal.append(fact)
                reader.opened = reader.seq, fact
        if end > reader.length:
            reader.length = end

    def _disturb(self, refs: Sequence[PageRef]) -> None:
        self._interrupt([reader for ref in refs for reader in self._readers_of.get(ref.page, ())])

    def _interrupt(self, readers: Sequence[_Reader]) -> None:
        for reader in readers:
            self._cut(reader)
            reader.current = False

    def _settle(self, refs: Sequence[PageRef]) -> None:
        for ref in refs:
            for reader in self._readers_of.get(ref.page, ()):
                if reader.opened and reader.opened[1].page == ref.page:
                    self._cut(reader)

    def _cut(self, reader: _Reader) -> None:
        if reader.opened:
            seq, fact = reader.opened
            written = (reader.length - 1) % self._page_size + 1 - fact.first_slot
            self._journal.append(fact._replace(kind=Kind.CUT.value, step=self._step, slot_count=written, source=seq))
            reader.opened = None

    def _discard(self, reader: _Reader, positions: range) -> None:
        if positions:
            self._slots(Kind.DISCARD, reader, positions.start, positions.stop)

    def _watch(self, reader: _Reader, table: PageTable) -> bool:
        """Notes that the reader now has this table. Returns whether that continues its previous one."""
        old = reader.table
        if is_continued := table.continues(old) and len(reader.pages) == len(old.pages):
            lost = {ref.page for ref in old.between(old.first, table.first)}
            gained = table.between(old.stop, table.stop)
        else:
            lost, gained = set(reader.pages), table.pages
        reader.pages -= lost
        for page in lost:
            self._readers_of[page].remove(reader)
        for page, _ in gained:
            if page not in reader.pages:
                reader.pages.add(page)
                self._readers_of[page].append(reader)
        reader.table = table
        return is_continued

    def _slots(self, kind: Kind, reader: _Reader, start: int, end: int) -> int:
        """Logs those of the positions that the reader's table has pages for."""
        size, holder, table = self._page_size, reader.holder, reader.table
        first = max(table.first, start // size)
        for offset, count in runs_of(table.between(first, (end - 1) // size + 1)):
            index = first + offset
            low, high = max(start, index * size), min(end, (index + count) * size)
            self._journal.append(self._fact(kind, holder, table[index], count, low % size, high - low, low))
        return self._journal.last_seq
