"""Keeps adapters in a worker's pool, and holds each sequence back from the scheduler until its adapter is there.

A sequence takes its adapter before any KV, and keeps it to its end. Whoever holds KV can therefore always go on, and
prefill never waits for decode, so nothing deadlocks. An adapter that nobody uses stays until its pages are needed.

When the pool is full of adapters in use, the waiting tenant that holds fewest pages goes first. It preempts a tenant
that would still hold as many as itself. Failing that, some adapters are closed to new sequences until they fall idle.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from tenure.engine.api import Adapter, Failure, Holder, Preempted, pages_for
from tenure.engine.execution.step import AdapterRead
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.tables import AdapterWrite
from tenure.engine.kv.transfer import Frame
from tenure.engine.protocol.messages import ForgetAdapters, Order, Policies, Purge, Tick, Withdraw
from tenure.engine.scheduling.adapter_loading import AdapterLoader, Place
from tenure.engine.scheduling.resources import WorkerResources

_IDLE_SECONDS = 900  # so even a worker that never hears of an adapter's removal does not keep it for long


class _Want(NamedTuple):
    tenant: str
    adapter: Adapter
    is_recheck: bool


class AdapterCache:
    def __init__(
        self,
        resources: WorkerResources,
        pool: PagePool,
        key: Callable[[Adapter], Hashable],
        loader: AdapterLoader,
        start: Callable[[Assignment], None],
        report: Callable[[Failure | Preempted], None],
    ) -> None:
        """`start` hands a sequence to the scheduler. Whatever is reported must later be released."""
        self._resources = resources
        self._pool = pool
        self._key = key
        self._loader = loader
        self._start = start
        self._report = report
        self._places: dict[Hashable, Place] = {}  # the one that has gone longest without losing a user is first
        self._wants: dict[_Want, dict[Holder, Assignment]] = {}  # oldest first
        self._wanted_by: dict[Holder, _Want] = {}
        self._used_by: dict[Holder, Place] = {}
        self._held = Counter[str]()  # the pages of the adapters that each tenant uses
        self._suspended: set[str] = set()
        self._stuck_at: int | None = None  # the free pages with which no more could be served, if nothing has changed

    def take_writes(self) -> list[tuple[AdapterWrite, bytes]]:
        return self._loader.take_writes()

    def held_back(self) -> list[Assignment]:
        loading = (place.users for place in self._places.values() if place.unwritten)
        return [assignment for waiting in (*self._wants.values(), *loading) for assignment in waiting.values()]

    def acquire(self, assignment: Assignment, adapter: Adapter) -> None:
        want = self._wanted_by[assignment.holder] = _Want(assignment.request.tenant, adapter, assignment.is_recheck)
        self._wants.setdefault(want, {})[assignment.holder] = assignment
        self._stuck_at = None

    def release(self, holder: Holder) -> None:
        """The attempt is over, and the scheduler will plan no more steps for it."""
        if want := self._wanted_by.pop(holder, None):
            del self._wants[want][holder]
            if not self._wants[want]:
                del self._wants[want]
            self._stuck_at = None
        elif place := self._used_by.pop(holder, None):
            self._leave(holder, place)
            self._stuck_at = None

    def serve(self) -> None:
        """Gives places to as many waiting sequences as may have them now."""
        if not self._wants or self._stuck_at == self._pool.free:
            return
        closed: list[Place] = []
        while self._wants:
            want = min(self._wants, key=lambda want: (want.is_recheck, self._held[want.tenant]))
            if not (place := self._places.get(self._key(want.adapter)) or self._allocate(want)):
                closed = [] if want.is_recheck else self._make_way(want)
                break
            self._join(want, place)
        for want in list(self._wants):
            if (place := self._places.get(self._key(want.adapter))) and place.users and place not in closed:
                self._join(want, place)
        self._stuck_at = self._pool.free

    def receive(self, message: Order | Frame | AdapterRead) -> None:
        """The scheduler must have had the message first."""
        match message:
            case AdapterRead() if place := self._loader.receive(message):
                self._fail(place, is_removed=message.is_removed)
            case Withdraw(holder):
                self.release(holder)
            case Tick():
                self._tick()
            case Purge():
                self._forget(lambda adapter: True)
            case ForgetAdapters(gone):
                self._forget(set(gone).__contains__)
            case Policies(policies):
                self._suspended = {tenant for tenant, policy in policies.items() if policy.is_suspended}
                self._forget(lambda adapter: adapter.tenant in self._suspended)

    def written(self, writes: Iterable[AdapterWrite]) -> None:
        for place in filter(None, map(self._loader.written, writes)):
            for assignment in list(place.users.values()):
                self._start(assignment)
            self._settle(place)
            self._stuck_at = None

    def _fail(self, place: Place, *, is_removed: bool) -> None:
        code = "adapter_removed" if is_removed else "adapter_unavailable"
        detail = "its adapter has been removed" if is_removed else "its adapter is damaged or cannot be read"
        for holder in list(place.users):
            self.release(holder)
            self._report(Failure(holder, code, detail))
        self._settle(place)

    def _forget(self, is_gone: Callable[[Adapter], bool]) -> None:
        for place in [place for place in self._places.values() if is_gone(place.adapter)]:
            place.is_leaving = True
            self._settle(place)

    def _tick(self) -> None:
        for place in [place for place in self._places.values() if not place.users]:
            place.idle_seconds += 1
            if place.idle_seconds > _IDLE_SECONDS and not place.unwritten:
                self._evict(place)

    def _allocate(self, want: _Want) -> Place | None:
        """Evicts idle adapters if that makes enough room. Their pages are free once a step has scrubbed them."""
        needed = pages_for(want.adapter.rank)
        if self._shortfall(want) > 0:
            return None
        for idle in self._idle():
            if self._resources.scrubber.soon_free(self._pool.index) < needed:
                self._evict(idle)
        if self._pool.free < needed:
            return None
        holding = self._pool.allocate_cached(next(iter(self._wants[want])), want.tenant, needed)
        place = self._places[self._key(want.adapter)] = Place(want.adapter, holding, want.tenant, unwritten=needed)
        place.is_leaving = want.adapter.tenant in self._suspended  # a sequence may arrive after the suspension
        self._loader.add(place)
        return place

    def _idle(self) -> list[Place]:
        return [place for place in self._places.values() if not (place.users or place.unwritten)]

    def _shortfall(self, want: _Want) -> int:
        room = self._resources.scrubber.soon_free(self._pool.index) + sum(place.size for place in self._idle())
        return pages_for(want.adapter.rank) - room

    def _make_way(self, want: _Want) -> list[Place]:
        """Returns the places that may take no new sequence, so that they fall idle."""
        shortfall, held = self._shortfall(want), self._held.copy()
        held[want.tenant] += pages_for(want.adapter.rank)
        in_use = sorted((place for place in self._places.values() if place.users), key=lambda place: place.generation)
        in_use.sort(key=lambda place: -min(held[tenant] for tenant in place.tenants))
        victims = _enough(_preemptible(in_use, held, want.tenant), shortfall)
        if sum(place.size for place in victims) < shortfall:
            return _enough(in_use, shortfall)
        for holder in [holder for place in victims for holder in place.users]:
            self._report(Preempted(holder))
        return victims

    def _join(self, want: _Want, place: Place) -> None:
        for holder, assignment in self._wants.pop(want).items():
            del self._wanted_by[holder]
            self._held[want.tenant] += 0 if place.tenants[want.tenant] else place.size
            place.tenants[want.tenant] += 1
            place.users[holder] = assignment
            place.idle_seconds = 0
            self._used_by[holder] = place
            self._resources.adapter_pages[holder] = place.holding.pages
            self._pool.share(holder, place.holding.pages)
            self._pool.recorder.shared(
                place.holding._replace(holder=holder),
                0,
                digests=[want.adapter.digest] * place.size,
                source_digests=[place.adapter.digest] * place.size,
            )
            if not place.unwritten:
                self._start(assignment)

    def _leave(self, holder: Holder, place: Place) -> None:
        tenant = place.users.pop(holder).request.tenant
        place.tenants -= Counter([tenant])
        if tenant not in place.tenants:
            self._held -= Counter({tenant: place.size})
        del self._resources.adapter_pages[holder]
        self._resources.scrubber.unshare(place.holding._replace(holder=holder))
        key = self._key(place.adapter)
        self._places[key] = self._places.pop(key)
        self._settle(place)

    def _settle(self, place: Place) -> None:
        """Evicts a place that has no user, if it is leaving or was never filled."""
        is_kept = self._places.get(self._key(place.adapter)) is place
        if is_kept and not place.users and (place.is_leaving or place.unwritten) and self._loader.cancel(place):
            self._evict(place)

    def _evict(self, place: Place) -> None:
        del self._places[self._key(place.adapter)]
        self._resources.scrubber.retire(place.holding)
        self._stuck_at = None


def _preemptible(in_use: list[Place], held: Counter[str], waiting: str) -> Iterable[Place]:
    """Those that only rechecks use, and then the newest of each tenant that would still hold as much as `waiting`."""
    yield from (rechecked := [place for place in in_use if all(holder.is_recheck for holder in place.users)])
    left = held.copy()
    others = [place for place in in_use if len(place.tenants) == 1 and place not in rechecked]
    while others:
        others.remove(place := max(others, key=lambda place: (left[next(iter(place.tenants))], place.generation)))
        [tenant] = place.tenants
        if left[tenant] - place.size >= held[waiting]:
            left[tenant] -= place.size
            yield place


def _enough(places: Iterable[Place], pages: int) -> list[Place]:
    """The first places that have that many pages together, or all if they have fewer."""
    taken: list[Place] = []
    for place in places:
        if sum(one.size for one in taken) < pages:
            taken.append(place)
    return taken
