"""A worker's pools, one for each cache group, seen together as a scheduler needs them."""

from collections.abc import Iterator, Sequence

from tenure.engine.api import Holder
from tenure.engine.audit.records.core_notes import RankDigests
from tenure.engine.audit.records.facts import Journal, Rule, note
from tenure.engine.kv.groups import UNLIMITED
from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.tables import Holding, PageTable, PageTables, StepFacts

PageCounts = Sequence[int]  # one for each cache group

_STEPS_BETWEEN_PROOFS = 256


class Pools:
    def __init__(
        self, pools: Sequence[PagePool], journal: Journal, worker: int, adapters: PagePool | None = None
    ) -> None:
        self.page_size = pools[0].group.page_size
        self.each = pools
        self.adapters = adapters  # its index follows those of the cache groups, and no sequence has a table in it
        self.with_adapters = [*pools, adapters] if adapters else pools
        self.state_groups = frozenset(pool.index for pool in pools if pool.group.is_state)
        self.is_bidirectional = any(pool.group.rule is Rule.WHOLE for pool in pools)
        self._journal = journal
        self._worker = worker
        self._step = 0
        self._ranks: Sequence[str] = ()

    def __iter__(self) -> Iterator[PagePool]:
        return iter(self.each)

    def __getitem__(self, group: int) -> PagePool:
        return self.with_adapters[group]

    @property
    def longest_sequence(self) -> int:
        return min(pool.group.longest_sequence(len(pool.pages)) for pool in self.each)

    @property
    def usable_tokens(self) -> int:
        """The longest sequence that fits without the pages that are in quarantine."""
        return min(pool.group.longest_sequence(pool.usable) for pool in self.each)

    @property
    def are_empty(self) -> bool:
        return all(pool.free == len(pool.pages) for pool in self.with_adapters)

    def have_free(self, counts: PageCounts) -> bool:
        return all(count <= pool.free for pool, count in zip(self.each, counts, strict=True))

    def fraction(self, counts: PageCounts) -> float:
        """Of the pool that these pages fill most."""
        return max(count / len(pool.pages) for pool, count in zip(self.each, counts, strict=True))

    def empty_tables(self, position: int) -> PageTables:
        """The tables, still without pages, of a sequence whose next step starts at `position`."""
        return tuple(PageTable(first=pool.group.first_page(position)) for pool in self.each)

    def lacking(self, tables: PageTables, end: int) -> PageCounts:
        """The pages that the tables need to hold every position before `end`."""
        return [max(0, pool.group.index_of(end - 1) + 1 - tables[pool.index].stop) for pool in self.each]

    def reach(self, tables: PageTables) -> int:
        """The first position that some table has no slot for."""
        stops = (tables[pool.index].stop * self.page_size for pool in self.each if not pool.group.is_state)
        return min(stops, default=UNLIMITED)

    def extend(self, holder: Holder, tenant: str, tables: PageTables, counts: PageCounts) -> PageTables:
        return tuple(pool.extend(holder, tenant, tables[pool.index], counts[pool.index]) for pool in self.each)

    def slide(self, holder: Holder, tables: PageTables, position: int) -> tuple[PageTables, list[Holding]]:
        """Returns the tables without the pages that are behind `position`'s windows, and the holder's own of those."""
        kept = tuple(tables[pool.index].from_page(pool.group.first_page(position)) for pool in self.each)
        slid = (pool for pool in self.each if kept[pool.index] is not tables[pool.index])
        return kept, [pool.take_before(holder, kept[pool.index].first) for pool in slid]

    def take_all(self, holder: Holder) -> list[Holding]:
        return [pool.take_all(holder) for pool in self.each]

    def mark_written(self, tables: PageTables, start: int, end: int) -> None:
        for pool in self.each:
            pool.mark_written(tables[pool.index], start, end)

    def evidence(self, holder: Holder) -> int:
        """The record that must be durable before output from the holder's latest step may leave (A3)."""
        seq = self.adapters.recorder.evidence(holder) if self.adapters else 0
        for pool in self.each:
            if (own := pool.recorder.evidence(holder)) > seq:
                seq = own
        return seq

    def executed(self, facts: StepFacts) -> None:
        self._step += 1
        self._ranks = facts.ranks
        if facts.ranks and (len(set(facts.ranks)) > 1 or self._step % _STEPS_BETWEEN_PROOFS == 1):
            self.note_ranks()
        for holding in facts.scrubbed:
            self[holding.group].mark_zeroed(holding)
        if self.adapters:  # first, because what a step writes is computed from the adapters that it reads
            for write in facts.loaded:
                self.adapters.mark_loaded(write)
            self.adapters.recorder.executed(facts)
        for pool in self.each:
            pool.recorder.executed(facts)

    def note_ranks(self) -> None:
        """A digest covers every earlier step, so equal ones show that the logged steps are those of every rank."""
        if self._ranks:
            self._journal.append(note(RankDigests(self._worker, self._step, self._ranks)))
