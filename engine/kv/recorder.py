"""Turns what one worker did to its pages into facts (A1, A2).

Every step reads all of its sequence's pages, so logging each read would make the log grow with the square of the
context. Instead, only a sequence's first step logs what it reads. After that, an OPEN record says that steps write some
more slots, and read them together with all that was read before. While steps are small, one OPEN covers the rest of a
page in advance.

The recorder checks every executed step against what it has logged. If a step does anything else, or anyone else touches
a page that is being read, it cuts the OPEN short and logs all the reads again. So a reader of the log can take each
record as one event.

The slot of a rejected draft is normally written again by the next step, so it needs no record. It is logged as a
DISCARD only if it stays as it is: when its sequence ends, or when a faulty step passes over it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tenure.engine.api import Holder
from tenure.engine.audit.records.facts import MAX_RUN_PAGES, Journal, Kind, PageFact, note
from tenure.engine.audit.records.notes import RankDigests
from tenure.engine.kv.tables import Access, Move, PageRef, PageTable, StepFacts

_STEPS_BETWEEN_PROOFS = 256


@dataclass(eq=False)
class _Reader:
    """What the log already says that a holder reads."""

    holder: Holder
    table: PageTable = ()
    length: int = 0  # the furthest position that it has written and read
    certain: int = 0  # the last step's positions from this one on were tentative
    rejected: range = range(0)  # the positions whose slots still hold rejected drafts
    current: bool = False  # none of the slots that the holder reads has changed since its reads were logged
    opened: tuple[int, PageFact] | None = None  # the seq and fact of an OPEN whose slots are not all written yet
    seq: int = 0
    pages: set[int] = field(default_factory=set)


class Recorder:
    def __init__(self, journal: Journal, worker: int, page_size: int) -> None:
        self._journal = journal
        self._worker = worker
        self._page_size = page_size
        self._step = 0
        self._ranks: Sequence[str] = ()
        self._readers: dict[Holder, _Reader] = {}
        self._readers_of: defaultdict[int, list[_Reader]] = defaultdict(list)

    def evidence(self, holder: Holder) -> int:
        """The record that must be durable before output from the holder's latest step may leave (A3)."""
        reader = self._readers.get(holder)
        return reader.seq if reader else self._journal.last_seq

    def allocated(self, holder: Holder, table: PageTable) -> None:
        self._whole_pages(Kind.ALLOCATE, holder, table)

    def shared(self, holder: Holder, table: PageTable, digests: Sequence[str], source_digests: Sequence[str]) -> None:
        """`table` is the start of the holder's table. Sharer and writer each have a prefix digest for each page."""
        size = self._page_size
        for index, count in _runs(table):
            fact = self._fact(Kind.SHARE, holder, table[index], count, 0, count * size, index * size)
            last = index + count - 1
            self._journal.append(fact._replace(digest=digests[last], source_digest=source_digests[last]))

    def unshared(self, holder: Holder, table: PageTable) -> None:
        self._leave(Kind.UNSHARE, holder, table)

    def released(self, holder: Holder, table: PageTable) -> None:
        self._leave(Kind.RELEASE, holder, table)

    def quarantined(self, holder: Holder, table: PageTable) -> None:
        self._whole_pages(Kind.QUARANTINE, holder, table)

    def executed(self, facts: StepFacts) -> None:
        self._step += 1
        self._ranks = facts.ranks
        if facts.ranks and (len(set(facts.ranks)) > 1 or self._step % _STEPS_BETWEEN_PROOFS == 1):
            self.note_ranks()
        for holder, table in facts.scrubbed:
            self._disturb(table)
            self._whole_pages(Kind.SCRUB, holder, table)
        self._disturb([move.ref for move in facts.received])
        self._moves(Kind.RECEIVE, facts.received)
        self._accesses(facts.accessed, facts.rejected)
        self._settle([move.ref for move in facts.sent])
        self._moves(Kind.SEND, facts.sent)

    def note_ranks(self) -> None:
        """A digest covers every earlier step, so equal ones show that the logged steps are those of every rank."""
        if self._ranks:
            self._journal.append(note(RankDigests(self._worker, self._step, self._ranks)))

    def _leave(self, kind: Kind, holder: Holder, table: PageTable) -> None:
        if reader := self._readers.pop(holder, None):
            self._cut(reader)
            self._discard(reader, reader.rejected)
            self._watch(reader, ())
        self._whole_pages(kind, holder, table)

    def _accesses(self, accesses: Sequence[Access], rejected: Mapping[Holder, int]) -> None:
        """Logs all writes before any read, because in each layer the kernels write every row before any row reads."""
        size, steps = self._page_size, [(self._follow(access), access) for access in accesses]
        overwritten: set[_Reader] = set()
        for reader, access in steps:
            for ref in access.table[access.start // size : (access.end - 1) // size + 1]:
                if len(self._readers_of[ref.page]) > 1:  # another sequence reads the page that this one writes
                    overwritten |= self._disturb([ref], but=reader)
        for reader, access in steps:
            self._write(reader, access)
            if reader.rejected or rejected:
                count = rejected.get(access.holder, 0)
                reader.rejected = range(access.end - count, max(reader.rejected.stop, access.end if count else 0))
        for reader, _ in steps:
            if not reader.current:
                self._settle(reader.table)
                reader.seq = self._slots(Kind.READ, reader, 0, reader.length)
                # If another row wrote over this reader's pages, log its next read too. By then that row's reads are
                # logged.
                reader.current = reader not in overwritten

    def _follow(self, access: Access) -> _Reader:
        """Returns the holder's reader, marked as not current if this access departs from what the log says of it."""
        holder, table = access.holder, access.table
        reader = self._readers.get(holder) or self._readers.setdefault(holder, _Reader(holder))
        if reader.rejected and access.start > reader.rejected.start:
            self._cut(reader)
            self._discard(reader, reader.rejected[: access.start - reader.rejected.start])
            reader.current = False
        if table is not reader.table:
            reader.current &= self._watch(reader, table)
        # A page that is in a table twice would change under its own reader.
        reader.current &= reader.certain <= access.start <= reader.length and len(reader.pages) == len(table)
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

    def _disturb(self, refs: Sequence[PageRef], but: _Reader | None = None) -> set[_Reader]:
        """These pages are about to change, so cuts their readers' OPENs and has their reads logged again."""
        readers = [reader for ref in refs for reader in self._readers_of.get(ref.page, ()) if reader is not but]
        for reader in readers:
            self._cut(reader)
            reader.current = False
        return set(readers)

    def _settle(self, refs: Sequence[PageRef]) -> None:
        """These pages are being read, so cuts any OPEN on them: the log must say exactly how far they are written."""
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
        """Notes that the reader now has this table. Returns whether the new table begins with its previous one."""
        if not (has_grown := table[: len(reader.table)] == reader.table):
            for page in reader.pages:
                self._readers_of[page].remove(reader)
            reader.table, reader.pages = (), set()
        for page, _ in table[len(reader.table) :]:
            if page not in reader.pages:
                reader.pages.add(page)
                self._readers_of[page].append(reader)
        reader.table = table
        return has_grown

    def _whole_pages(self, kind: Kind, holder: Holder, table: PageTable) -> None:
        for index, count in _runs(table):
            self._journal.append(self._fact(kind, holder, table[index], count, 0, count * self._page_size, None))

    def _slots(self, kind: Kind, reader: _Reader, start: int, end: int) -> int:
        size, holder, table = self._page_size, reader.holder, reader.table
        first = start // size
        for offset, count in _runs(table[first : (end - 1) // size + 1]):
            index = first + offset
            low, high = max(start, index * size), min(end, (index + count) * size)
            self._journal.append(self._fact(kind, holder, table[index], count, low % size, high - low, low))
        return self._journal.last_seq

    def _moves(self, kind: Kind, moves: Sequence[Move]) -> None:
        runs: list[PageFact] = []
        for holder, ref, slots, position, transfer, sent_position in moves:
            fact = self._fact(kind, holder, ref, 1, 0, slots, position)
            fact = fact._replace(transfer=transfer, source=sent_position)
            if runs and self._continues(runs[-1], fact):
                last = runs.pop()
                fact = last._replace(page_count=last.page_count + 1, slot_count=last.slot_count + slots)
            runs.append(fact)
        for fact in runs:
            self._journal.append(fact)

    def _continues(self, run: PageFact, fact: PageFact) -> bool:
        if run.page_count == MAX_RUN_PAGES or run.slot_count != run.page_count * self._page_size:
            return False
        return fact == run._replace(
            page=run.page + run.page_count,
            page_count=1,
            slot_count=fact.slot_count,
            position=None if run.position is None else run.position + run.slot_count,
            source=None if run.source is None else run.source + run.slot_count,
        )

    def _fact(
        self, kind: Kind, holder: Holder, ref: PageRef, pages: int, slot: int, slots: int, position: int | None
    ) -> PageFact:
        return PageFact(
            kind.value, self._worker, *holder, self._step, ref.page, pages, ref.generation, slot, slots, position
        )


def _runs(table: PageTable) -> Iterator[tuple[int, int]]:
    """The index and length of each run of neighbouring pages of one generation."""
    start = 0
    for index in range(1, len(table) + 1):
        page, generation = table[start]
        length = index - start
        if index == len(table) or length == MAX_RUN_PAGES or table[index] != (page + length, generation):
            yield start, length
            start = index
