"""Brings a prompt's cached pages back from the tiers, into prefill pages that the prompt already holds.

A store never touches the pool. It gives frames, which G3 checks and a step writes, so an abort only has to forget them.
A load that meets a bad page or a slow disk is given up. Its prompt then begins again, from what is left of its hit.
"""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from tenure.engine.api import Holder
from tenure.engine.execution.step import Arrival, Step
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.tables import Holding, Move, PageRef, PageTable, StepFacts
from tenure.engine.kv.transfer import Manifest
from tenure.engine.offload.store import StoredFrame
from tenure.engine.offload.tier import TierPage
from tenure.engine.offload.tier_cache import TierCache

_MOST_READ_BYTES = 128 << 20  # of one tier's frames that are not in the pool yet
_BATCH_BYTES = 16 << 20  # checking so many holds the event loop for about two milliseconds
_SLOWEST_BYTES_A_TICK = 32 << 20
_PATIENCE_TICKS = 2  # for how long a prompt waits for a disk that gives less than that
_REST_TICKS = 10  # for how long no prompt asks a tier that was too slow


class Wanted(NamedTuple):
    source: TierCache
    page: TierPage
    expected: Manifest  # from the prompt's own request
    ref: PageRef  # the prefill page that it is to fill


@dataclass(eq=False)
class _Load:
    holder: Holder
    tenant: str
    transfer: int
    unread: deque[Wanted]
    lacking: Counter[TierCache]  # the pages that have not reached a step yet
    patience: int = _PATIENCE_TICKS
    ready: list[tuple[Wanted, StoredFrame]] = field(default_factory=list)
    has_failed: bool = False


class Loader:
    def __init__(self, pools: Pools, verifier: TransferVerifier, wake: Callable[[], None]) -> None:
        """`wake` has the worker plan another step."""
        self._pools = pools
        self._verifier = verifier
        self._wake = wake
        self._loads: dict[Holder, _Load] = {}
        self._landing: list[Wanted] = []  # in the running step
        self._read_bytes = Counter[TierCache]()
        self._read_for = Counter[str]()  # the same bytes, by tenant
        self._delivered = Counter[TierCache]()  # bytes, since the last tick
        self._resting: dict[TierCache, int] = {}  # the ticks that are left
        self._has_ticked = False  # since the last plan. Ticks that piled up behind a long step are not a tier's fault.

    def __contains__(self, holder: Holder) -> bool:
        return holder in self._loads

    def __iter__(self) -> Iterator[Holder]:
        return iter(self._loads)

    def may_ask(self, source: TierCache) -> bool:
        return source not in self._resting

    def begin(self, holder: Holder, transfer: int, wanted: Sequence[Wanted]) -> None:
        for one in wanted:
            one.page.transfers += 1
        lacking = Counter(one.source for one in wanted)
        self._loads[holder] = _Load(holder, wanted[0].expected.tenant, transfer, deque(wanted), lacking)
        self.read_more()

    def cancel(self, holder: Holder) -> None:
        if load := self._loads.pop(holder, None):
            self._unpin(load.unread)
            self._let_go([one for one, _ in load.ready])
            self.read_more()

    def plan(self, step: Step) -> dict[Holder, bool]:
        """Adds the frames that have come to the step. Returns the loads that have ended, and whether each is whole."""
        ended, self._has_ticked = {}, False
        for holder, load in list(self._loads.items()):
            try:
                for one, _ in load.ready:
                    self._verifier.check_destination(self._pools[one.page.group], holder, one.ref)
            except GuardTripped:
                load.has_failed = True
            if load.has_failed or not load.lacking:
                ended[holder] = not load.has_failed
                self.cancel(holder)
            else:
                step.arrivals += self._send(load)
        return ended

    def landed(self) -> list[Wanted]:
        """Call this once the step has run. Returns what it has written."""
        landed, self._landing = self._landing, []
        for one in landed:
            pool, end = self._pools[one.page.group], one.expected.tokens
            pool.mark_written(PageTable((one.ref,), pool.group.index_of(end - 1)), end - pool.group.slots, end)
            one.source.results["loaded"] += 1
        self._let_go(landed)
        self.read_more()
        return landed

    def tick(self) -> None:
        self._resting = {one: left - 1 for one, left in self._resting.items() if left > 0 or self._read_bytes[one]}
        if self._has_ticked:
            return
        self._has_ticked = True
        # While frames wait for a step, it is the steps that are slow.
        busy = {one.source for load in self._loads.values() for one, _ in load.ready}
        for load in self._loads.values():
            for source in load.lacking.keys() - busy:
                if source.tier.name == "disk" and self._delivered[source] < _SLOWEST_BYTES_A_TICK:
                    load.patience -= 1
                    if load.patience < 0 and not load.has_failed:
                        self._give_up_on(source)
        self._delivered.clear()

    def read_more(self) -> None:
        """The tenant with the fewest bytes on their way goes first, so a long prompt does not hold up the others."""
        waiting = [load for load in self._loads.values() if load.unread and not load.has_failed]
        while waiting:
            load = min(waiting, key=lambda load: self._read_for[load.tenant])
            if batch := self._next_batch(load):
                self._loads[load.holder] = self._loads.pop(load.holder)  # equals take turns
                source = batch[0].source
                source.tier.store.read([source.place_of(one.page) for one in batch], partial(self._check, load, batch))
            if not (batch and load.unread) or load.has_failed:
                waiting.remove(load)

    def _next_batch(self, load: _Load) -> list[Wanted]:
        batch, size, source = list[Wanted](), 0, load.unread[0].source
        while load.unread and size < _BATCH_BYTES and self._read_bytes[source] < _MOST_READ_BYTES:
            if load.unread[0].source is not source:
                break
            if not (page := load.unread[0].page).is_written:
                if page.is_dropped:
                    self._fail(load)
                break
            batch.append(load.unread.popleft())
            size += page.size
            self._read_bytes[source] += page.size
            self._read_for[load.tenant] += page.size
        return batch

    def _check(self, load: _Load, batch: list[Wanted], found: list[StoredFrame | None]) -> None:
        source = batch[0].source
        self._delivered[source] += sum(one.page.size for one in batch)
        sound = {one: stored for one, stored in zip(batch, found, strict=True) if stored and self._passes(one, stored)}
        if damaged := [one.page for one in batch if one not in sound]:
            source.results["damaged"] += len(damaged)
            source.drop(damaged)
            # What has spoilt one page has often spoilt the rest, and each would cost this prompt another try.
            source.drop([one.page for one in load.unread if one.source is source])
            self._fail(load)
        if self._loads.get(load.holder) is load and not damaged:
            load.ready += sound.items()
            self._wake()
        else:
            self._let_go(batch)
            self.read_more()

    def _passes(self, wanted: Wanted, stored: StoredFrame) -> bool:
        try:
            self._verifier.check_offloaded(wanted.expected, wanted.page.group, stored.frame)
        except GuardTripped:
            return False
        return True

    def _send(self, load: _Load) -> list[Arrival]:
        runs: list[list[tuple[Wanted, StoredFrame]]] = []
        for item in load.ready:
            if not (runs and self._follows(item[0], runs[-1][-1][0])):
                runs.append([])
            runs[-1].append(item)
        load.ready = []
        return [arrival for run in runs for arrival in self._send_run(load, run)]

    def _follows(self, one: Wanted, before: Wanted) -> bool:
        is_next = one.expected.tokens == before.expected.tokens + self._pools.page_size
        return is_next and (one.source, one.page.group) == (before.source, before.page.group)

    def _send_run(self, load: _Load, run: Sequence[tuple[Wanted, StoredFrame]]) -> list[Arrival]:
        """Logs the pages that the frames really came from (A2), as shared by the prompt while they were sent."""
        source, group = run[0][0].source, run[0][0].page.group
        slots, recorder = self._pools[group].group.slots, source.pools[group].recorder
        moves, arrivals = [], []
        for one, stored in run:
            position = one.expected.tokens - slots
            moves.append(Move(load.holder, group, stored.place.ref, slots, position, load.transfer))
            frame = replace(stored.frame, transfer=load.transfer, position=position)
            arrivals.append(Arrival(load.holder, one.ref, position, frame))
            self._landing.append(one)
        load.lacking -= Counter({source: len(run)})
        holding = Holding(load.holder, group, tuple(move.ref for move in moves))
        recorder.shared(
            holding,
            moves[0].position,
            digests=[one.expected.prompt_digest.hex() for one, _ in run],
            source_digests=[stored.frame.manifest.prompt_digest.hex() for _, stored in run],
        )
        source.log(StepFacts(sent=moves))
        recorder.unshared(holding)
        return arrivals

    def _give_up_on(self, source: TierCache) -> None:
        """No prompt asks the tier again until it has rested, and has answered all that it was asked."""
        self._resting[source] = _REST_TICKS
        for load in self._loads.values():
            if source in load.lacking:
                source.results["timed_out"] += load.lacking[source]
                source.drop([one.page for one in load.unread if one.source is source and not one.page.is_written])
                self._fail(load)

    def _fail(self, load: _Load) -> None:
        load.has_failed = True
        self._wake()

    def _let_go(self, read: Sequence[Wanted]) -> None:
        for one in read:
            self._read_bytes[one.source] -= one.page.size
            self._read_for[one.expected.tenant] -= one.page.size
        self._read_for = +self._read_for
        self._unpin(read)

    def _unpin(self, wanted: Sequence[Wanted]) -> None:
        for source, own in itertools.groupby(wanted, lambda one: one.source):
            source.transfers_ended([one.page for one in own])
