"""The ledger and the recorder of a tier's pool. Its pages are written once, and no step runs on them."""

from collections.abc import Iterator, Mapping, Sequence

from tenure.engine.api import Holder
from tenure.engine.audit.records.facts import Kind
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.kv.pages import Page, PagePool, PageState
from tenure.engine.kv.recorder import Recorder, runs_of
from tenure.engine.kv.tables import Access, Holding, PageRef


class TierRecorder(Recorder):
    """It never has an OPEN record to keep true."""

    def allocated(self, holder: Holder, pages: Sequence[PageRef]) -> None:
        """`allocated_for` logs this, with the transfer."""

    def allocated_for(self, transfer: int, holder: Holder, pages: Sequence[PageRef]) -> None:
        for index, count in runs_of(pages):
            fact = self._fact(Kind.ALLOCATE, holder, pages[index], count, 0, count * self._page_size, None)
            self._journal.append(fact._replace(transfer=transfer))

    def lost(self, holder: Holder, ref: PageRef) -> None:
        self._whole_pages(Kind.LOST, holder, [ref])

    def evidence(self, holder: Holder) -> int:
        return self._journal.last_seq

    def _accesses(self, accesses: Sequence[Access], rejected: Mapping[Holder, int]) -> None:
        pass

    def _settle(self, refs: Sequence[PageRef]) -> None:
        pass

    _disturb = _settle

    def _let_go(self, holding: Holding) -> None:
        pass


class TierPool(PagePool):
    """It gains pages as it needs them, because the tier's room is shared with every other cache group and model."""

    recorder: TierRecorder

    def __init__(
        self, group: CacheGroup, index: int, number: int, recorder: TierRecorder, generations: Iterator[int]
    ) -> None:
        super().__init__(group, index, 0, recorder, generations)
        self.number = number  # in the log

    def allocate(self, transfer: int, holder: Holder, tenant: str, count: int) -> tuple[PageRef, ...]:
        """The pages are the cache's from the start. They are logged under the holder of the pages that they copy."""
        for _ in range(count - self.free):
            self._free.append(len(self.pages))  # the highest number goes last, so this is still a heap
            self.pages.append(Page())
            self.census[PageState.FREE] += 1
        holding = self.allocate_cached(holder, tenant, count)
        self.recorder.allocated_for(transfer, holder, holding.pages)
        return holding.pages

    def log_lost(self) -> None:
        for number, page in enumerate(self.pages):
            if page.owner and page.state is not PageState.FREE:
                self.recorder.lost(page.owner, PageRef(number, page.generation))
