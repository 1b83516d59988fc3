"""Fills adapters' places: has a few adapters read at a time, and gives their pages to the steps, a few to each."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from tenure.engine.api import Adapter, Holder
from tenure.engine.execution.step import AdapterRead
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.tables import AdapterWrite, Holding

_MOST_IN_HAND = 2  # adapters that are being read or written, which bounds the memory that loading takes
_STEP_BYTES = 16 << 20  # about the most that one step writes, since all of its sequences wait for that

ReadAdapter = Callable[[Adapter, int], None]  # starts a read, which ends in an `AdapterRead` with that generation


@dataclass(eq=False, slots=True)
class Place:
    """The pages that one adapter has in a worker."""

    adapter: Adapter
    holding: Holding
    tenant: str  # that first wanted it
    unwritten: int
    users: dict[Holder, Assignment] = field(default_factory=dict)
    tenants: Counter[str] = field(default_factory=Counter)  # of the users
    idle_seconds: int = 0
    is_leaving: bool = False  # it is evicted as soon as it has no user

    @property
    def size(self) -> int:
        return len(self.holding.pages)

    @property
    def generation(self) -> int:
        return self.holding.pages[0].generation


class AdapterLoader:
    def __init__(self, read: ReadAdapter, page_bytes: int) -> None:
        self._read = read
        self._step_pages = max(1, _STEP_BYTES // page_bytes)
        self._unread: list[Place] = []
        self._in_hand: dict[int, Place] = {}  # by generation
        self._writes = deque[tuple[AdapterWrite, bytes]]()

    def add(self, place: Place) -> None:
        self._unread.append(place)
        self._start()

    def cancel(self, place: Place) -> bool:
        """Returns False if it is too late, because the adapter is being read or written."""
        if place in self._unread:
            self._unread.remove(place)
        return place.generation not in self._in_hand

    def receive(self, read: AdapterRead) -> Place | None:
        """Returns the place if it cannot be filled."""
        place = self._in_hand[read.generation]
        if len(read.payloads) != place.size:
            return self._end(place)
        holder, refs = place.holding.holder, place.holding.pages
        self._writes += [(AdapterWrite(holder, ref, place.adapter, n), read.payloads[n]) for n, ref in enumerate(refs)]
        return None

    def take_writes(self) -> list[tuple[AdapterWrite, bytes]]:
        return [self._writes.popleft() for _ in range(min(len(self._writes), self._step_pages))]

    def written(self, write: AdapterWrite) -> Place | None:
        """Returns the place if that was its last page."""
        place = self._in_hand[write.ref.generation]
        place.unwritten -= 1
        return None if place.unwritten else self._end(place)

    def _end(self, place: Place) -> Place:
        del self._in_hand[place.generation]
        self._start(after=place.tenant)
        return place

    def _start(self, after: str | None = None) -> None:
        """A tenant whose adapter is being loaded, or just was, lets the others go first."""
        while self._unread and len(self._in_hand) < _MOST_IN_HAND:
            served = {after, *(place.tenant for place in self._in_hand.values())}
            self._unread.remove(place := min(self._unread, key=lambda place: place.tenant in served))
            self._in_hand[place.generation] = place
            self._read(place.adapter, place.generation)
