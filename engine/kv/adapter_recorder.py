"""The recorder of a pool of adapters.

A sequence's first step logs a READ of its adapter's pages, which stands for its later steps too. The recorder checks
every executed step against that, and logs a new READ if the step used other pages, or if one of its pages has changed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tenure.engine.api import Holder, pages_for
from tenure.engine.audit.records.facts import Journal, Kind
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.kv.recorder import Recorder, runs_of
from tenure.engine.kv.tables import Access, AdapterWrite, Holding, PageRef, StepFacts


@dataclass(slots=True)
class _LoggedRead:
    pages: tuple[PageRef, ...]
    seq: int
    is_current: bool = True


class AdapterRecorder(Recorder):
    def __init__(self, journal: Journal, group: CacheGroup, *, index: int, pool: int) -> None:
        super().__init__(journal, group, index=index, pool=pool)
        self._reads: dict[Holder, _LoggedRead] = {}

    def executed(self, facts: StepFacts) -> None:
        """No transfer or copy touches these pages."""
        self._step += 1
        self._scrubs(facts.scrubbed)
        self._loads(facts.loaded)
        self._accesses(facts.accessed, facts.rejected)

    def evidence(self, holder: Holder) -> int:
        read = self._reads.get(holder)
        return read.seq if read else 0

    def _loads(self, writes: Sequence[AdapterWrite]) -> None:
        for holder, ref, adapter, part in writes:
            self._disturb([ref])
            fact = self._fact(Kind.WRITE, holder, ref, 1, 0, pages_for(adapter.rank) - part, part)
            self._journal.append(
                fact._replace(digest=adapter.digest, source_digest=adapter.pseudonym or adapter.tenant)
            )

    def _accesses(self, accesses: Sequence[Access], rejected: Mapping[Holder, int]) -> None:
        for access in accesses:
            if self._reads and (read := self._reads.get(access.holder)):
                if not read.is_current or read.pages != access.adapter_pages:
                    self._read(access)
            elif access.adapter or access.adapter_pages:
                self._read(access)

    def _read(self, access: Access) -> None:
        """A step that should use an adapter and does not logs a READ of no pages."""
        pages, digest = access.adapter_pages, access.adapter.digest if access.adapter else None
        for index, count in runs_of(pages) if pages else [(0, 0)]:
            first = pages[index] if pages else PageRef(0, 0)
            fact = self._fact(Kind.READ, access.holder, first, count, 0, len(pages) - index, index)
            self._journal.append(fact._replace(source=access.start, digest=digest))
        self._reads[access.holder] = _LoggedRead(pages, self._journal.last_seq)

    def _settle(self, refs: Sequence[PageRef]) -> None:
        """The log always says exactly what these pages hold."""

    def _disturb(self, refs: Sequence[PageRef]) -> None:
        if changed := {ref.page for ref in refs}:
            for read in self._reads.values():
                read.is_current &= changed.isdisjoint(ref.page for ref in read.pages)

    def _let_go(self, holding: Holding) -> None:
        self._reads.pop(holding.holder, None)
