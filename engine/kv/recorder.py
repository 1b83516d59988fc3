"""Turns what a worker did to one pool's pages into facts (A1, A2). How steps are logged depends on the pool's rule."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from tenure.engine.api import Holder
from tenure.engine.audit.records.facts import MAX_RUN_PAGES, Journal, Kind, PageFact, logged_attempt
from tenure.engine.kv.groups import CacheGroup
from tenure.engine.kv.tables import Access, Holding, Move, PageRef, StepFacts


class Recorder(ABC):
    def __init__(self, journal: Journal, group: CacheGroup, *, index: int, pool: int) -> None:
        """`index` is the group's place among the model's, and `pool` is the pool's number in the log."""
        self._journal = journal
        self._group = group
        self._index = index
        self._pool = pool
        self._page_size = group.slots
        self._step = 0

    def allocated(self, holder: Holder, pages: Sequence[PageRef]) -> None:
        self._whole_pages(Kind.ALLOCATE, holder, pages)

    def shared(self, holding: Holding, position: int, *, digests: Sequence[str], source_digests: Sequence[str]) -> None:
        """The pages begin at `position`. Their sharer and their writers each have a prefix digest for each page."""
        size, (holder, _, pages, _) = self._page_size, holding
        for index, count in runs_of(pages):
            fact = self._fact(Kind.SHARE, holder, pages[index], count, 0, count * size, position + index * size)
            last = index + count - 1
            self._journal.append(fact._replace(digest=digests[last], source_digest=source_digests[last]))

    def unshared(self, holding: Holding) -> None:
        self._let_go(holding)
        self._whole_pages(Kind.UNSHARE_SOME if holding.goes_on else Kind.UNSHARE, holding.holder, holding.pages)

    def released(self, holding: Holding) -> None:
        self._let_go(holding)
        self._whole_pages(Kind.RELEASE_SOME if holding.goes_on else Kind.RELEASE, holding.holder, holding.pages)

    def quarantined(self, holding: Holding) -> None:
        self._whole_pages(Kind.QUARANTINE, holding.holder, holding.pages)

    def executed(self, facts: StepFacts) -> None:
        self._step += 1
        if facts.offloaded:
            self._send([move for move in facts.offloaded if move.group == self._index])
        self._scrubs(facts.scrubbed)
        received, sent = (
            [move for move in moves if move.group == self._index] for moves in (facts.received, facts.sent)
        )
        self._disturb([move.ref for move in received])
        self._moves(Kind.RECEIVE, received)
        for holder, group, source, target, tokens in facts.copied:
            if group == self._index:
                self._settle([source])
                self._disturb([target])
                self._journal.append(
                    self._fact(Kind.COPY, holder, target, 1, 0, 1, tokens - 1)._replace(source=source.page)
                )
        self._accesses(facts.accessed, facts.rejected)
        self._send(sent)

    @abstractmethod
    def evidence(self, holder: Holder) -> int:
        """The record that must be durable before output from the holder's latest step may leave (A3)."""

    @abstractmethod
    def _accesses(self, accesses: Sequence[Access], rejected: Mapping[Holder, int]) -> None:
        """Logs whatever these accesses of one step did that no OPEN record already stands for."""

    @abstractmethod
    def _settle(self, refs: Sequence[PageRef]) -> None:
        """These pages are being read, so the log must say exactly what they hold."""

    @abstractmethod
    def _disturb(self, refs: Sequence[PageRef]) -> None:
        """These pages are about to change, so no OPEN record can stand for the next read of them."""

    @abstractmethod
    def _let_go(self, holding: Holding) -> None:
        """The holder is about to give these pages up."""

    def _scrubs(self, scrubbed: Sequence[Holding]) -> None:
        for holder, group, pages, _ in scrubbed:
            if group == self._index:
                self._disturb(pages)
                self._whole_pages(Kind.SCRUB, holder, pages)

    def _whole_pages(self, kind: Kind, holder: Holder, pages: Sequence[PageRef]) -> None:
        for index, count in runs_of(pages):
            self._journal.append(self._fact(kind, holder, pages[index], count, 0, count * self._page_size, None))

    def _send(self, moves: Sequence[Move]) -> None:
        self._settle([move.ref for move in moves])
        self._moves(Kind.SEND, moves)

    def _moves(self, kind: Kind, moves: Sequence[Move]) -> None:
        runs: list[PageFact] = []
        for holder, _, ref, slots, position, transfer, sent_position in moves:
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
        who = holder.request, holder.sequence, logged_attempt(holder.attempt, is_recheck=holder.is_recheck)
        return PageFact(
            kind.value, self._pool, *who, self._step, ref.page, pages, ref.generation, slot, slots, position
        )


def runs_of(pages: Sequence[PageRef]) -> Iterator[tuple[int, int]]:
    """The index and length of each run of neighbouring pages of one generation."""
    start = 0
    for index in range(1, len(pages) + 1):
        page, generation = pages[start]
        length = index - start
        if index == len(pages) or length == MAX_RUN_PAGES or pages[index] != (page + length, generation):
            yield start, length
            start = index
