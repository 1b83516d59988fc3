"""One prefill worker's pages in one tier: how they come in, move down, and are released and scrubbed."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tenure.engine.api import Holder, TierStatus
from tenure.engine.audit.records.facts import Journal
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.kv.pages import PageState
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.prefix_cache import Prefix, PrefixCache
from tenure.engine.kv.tables import Holding, Move, PageRef, StepFacts
from tenure.engine.kv.transfer import PageFrame
from tenure.engine.offload.ledger import TierPool
from tenure.engine.offload.store import Place, StoredFrame
from tenure.engine.offload.tier import Tier, TierPage

_RESULTS = "stored", "loaded", "no_room", "write_failed", "damaged", "timed_out"


@dataclass(frozen=True)
class Shipment:
    """A transfer into a tier, of one holder's pages in one cache group."""

    target: "TierCache"
    transfer: int
    pages: list[TierPage]  # in the order of their positions
    sources: list[PageRef]

    def moves(self, refs: Sequence[PageRef]) -> list[Move]:
        """Into those pages, or out of them."""
        group, holder = self.pages[0].group, self.pages[0].manifest.holder
        slots = self.target.pools[group].group.slots
        places = zip(refs, (page.manifest.tokens - slots for page in self.pages), strict=True)
        return [Move(holder, group, ref, slots, position, self.transfer) for ref, position in places]


class TierCache:
    def __init__(
        self,
        tier: Tier,
        pools: Sequence[TierPool],
        *,
        journal: Journal,
        scrub: type[Scrubber],
        cache: PrefixCache,
        below: "TierCache | None",
        mint_id: Callable[[], int],
    ) -> None:
        self.tier = tier
        self.pools = pools
        self.pages: dict[tuple[Prefix, int], TierPage] = {}  # by prefix and cache group
        self.counts = Counter[tuple[int, str]]()  # of pages, by cache group and tenant
        self.results = Counter(dict.fromkeys(_RESULTS, 0))  # in pages
        self.on_written: Callable[[], None] = lambda: None
        self._all = Pools(pools, journal, pools[0].number)
        self._scrubber = scrub(self._all)
        self._cache = cache
        self._below = below
        self._mint_id = mint_id
        self._by_use: dict[int, dict[TierPage, None]] = {}  # by the tick of their last use

    @property
    def is_empty(self) -> bool:
        return self._all.are_empty

    def status(self) -> TierStatus:
        census = {pool.group.name: {state.value: n for state, n in pool.census.items()} for pool in self.pools}
        used = sum((len(pool.pages) - pool.free) * pool.group.page_bytes for pool in self.pools)
        return TierStatus(size_bytes=self.tier.size, used_bytes=used, cache_groups=census, pages=dict(self.results))

    def place_of(self, page: TierPage) -> Place:
        return Place(self.pools[page.group].number, page.ref)

    def log(self, facts: StepFacts) -> None:
        self._all.executed(facts)

    def reserve(self, offered: Sequence[TierPage]) -> list[Shipment]:
        """Finds room for copies of pages that are leaving the level above, here or else in the tier below."""
        sources: dict[TierPage, TierPage] = {}  # by copy
        for page in offered:
            if copy := self.pages.get((page.prefix, page.group)):
                self.touch(copy, page.used)
            else:
                sources[replace(page, push_out=self.push_out, transfers=1, is_written=False)] = page
        # A page that cannot be erased still takes room, and its tier's disk is unlikely to take another.
        is_stuck = any(pool.census[PageState.QUARANTINED] for pool in self.pools)
        admitted = [] if is_stuck else self.tier.admit(list(sources))
        shipments = []
        for (group, holder), pages in _by_holder(admitted).items():
            pages.sort(key=lambda page: page.manifest.tokens)
            shipment = Shipment(self, self._mint_id(), pages, [sources.pop(page).ref for page in pages])
            refs = self.pools[group].allocate(shipment.transfer, holder, pages[0].manifest.tenant, len(pages))
            for page, ref in zip(pages, refs, strict=True):
                page.ref = ref
                self._add(page)
            shipments.append(shipment)
        self.results["no_room"] += len(sources)
        return shipments + (self._below.reserve(list(sources.values())) if self._below else [])

    def receive(self, shipment: Shipment, frames: Sequence[PageFrame | None]) -> None:
        """Takes the frames of a shipment whose sending has been logged."""
        moves = shipment.moves([page.ref for page in shipment.pages])
        self.log(StepFacts(received=[move._replace(sent_position=move.position) for move in moves]))
        arrived = zip(shipment.pages, frames, strict=True)
        wanted = {page: StoredFrame(self.place_of(page), one) for page, one in arrived if one and not page.is_dropped}

        def done(results: list[bool]) -> None:
            for page, is_written in zip(wanted, results, strict=True):
                page.is_written = is_written
                self.results["stored" if is_written else "write_failed"] += 1
            self.tier.unwritten -= sum(page.size for page in shipment.pages)
            self.drop([page for page in shipment.pages if not page.is_written])
            self.transfers_ended(shipment.pages)
            self.on_written()

        self.tier.store.write(list(wanted.values()), done)

    def push_out(self, pages: Sequence[TierPage]) -> None:
        """The tier needs these pages' room. They go to the tier below, if that has room for them."""
        shipments = self._below.reserve(pages) if self._below else []
        self._forget(pages)
        by_ref = {(page.group, page.ref): page for page in pages}
        for shipment in shipments:
            sources = [by_ref.pop((shipment.pages[0].group, ref)) for ref in shipment.sources]
            self._release(sources, open_transfer=shipment.transfer)
            self.tier.store.read(list(map(self.place_of, sources)), partial(self._send_down, shipment))
        self._release(by_ref.values())

    def touch(self, page: TierPage, used: int) -> None:
        self.tier.touch(page)
        del self._by_use[page.used][page]
        page.used = max(page.used, used)
        self._by_use.setdefault(page.used, {})[page] = None

    def drop(self, pages: Iterable[TierPage]) -> None:
        """No prompt finds these pages any more. Each is released as soon as no transfer touches it."""
        kept = [page for page in pages if not page.is_dropped]
        self._forget(kept)
        self._release(page for page in kept if not page.transfers)

    def transfers_ended(self, pages: Sequence[TierPage]) -> None:
        for page in pages:
            page.transfers -= 1
        self._release(page for page in pages if page.is_dropped and not page.transfers)

    def drop_oldest(self, group: int, tenant: str, count: int) -> None:
        own = (page for page in self.tier.pages_of(tenant) if self.pages.get((page.prefix, group)) is page)
        self.drop(itertools.islice(own, max(0, min(count, self.counts[group, tenant]))))

    def tick(self, *, used_before: int) -> None:
        for used in [used for used in self._by_use if used < used_before]:
            self.drop(self._by_use[used])
            del self._by_use[used]
        self._scrubber.tick()
        self._scrub()

    def _add(self, page: TierPage) -> None:
        self.pages[page.prefix, page.group] = page
        self.counts[page.group, page.manifest.tenant] += 1
        self._by_use.setdefault(page.used, {})[page] = None
        self._cache.keep(page.prefix)

    def _forget(self, pages: Sequence[TierPage]) -> None:
        for page in pages:
            page.is_dropped = True
            del self.pages[page.prefix, page.group], self._by_use[page.used][page]
            self.counts[page.group, page.manifest.tenant] -= 1
            self.tier.remove(page)
            self._cache.let_go(page.prefix)

    def _send_down(self, shipment: Shipment, found: list[StoredFrame | None]) -> None:
        refs = [stored.place.ref if stored else ref for stored, ref in zip(found, shipment.sources, strict=True)]
        self.log(StepFacts(sent=shipment.moves(refs)))
        shipment.target.receive(shipment, [stored.frame if stored else None for stored in found])
        self._scrubber.writer_stopped(shipment.transfer)
        self._scrub()

    def _release(self, pages: Iterable[TierPage], open_transfer: int | None = None) -> None:
        for (group, holder), own in _by_holder(pages).items():
            holding = self.pools[group].evicted(holder, [page.ref for page in own])
            self._scrubber.retire(holding, open_transfer=open_transfer)
        self._scrub()

    def _scrub(self) -> None:
        for holding in self._scrubber.take_due():
            places = [Place(self.pools[holding.group].number, ref) for ref in holding.pages]
            self.tier.store.erase(places, partial(self._erased, holding))

    def _erased(self, holding: Holding, results: list[bool]) -> None:
        if all(results):
            self.log(StepFacts(scrubbed=[holding]))
            self._scrubber.zeroed([holding])
        else:
            self._scrubber.zeroed([], failed=[holding])


def _by_holder(pages: Iterable[TierPage]) -> dict[tuple[int, Holder], list[TierPage]]:
    """By cache group and holder, which is what one record can stand for."""
    grouped = defaultdict(list)
    for page in pages:
        grouped[page.group, page.manifest.holder].append(page)
    return grouped
