"""The sequences that hold a decode worker's pages, and how much each tenant has of the pools and of the batch."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field

from tenure.engine.api import Holder
from tenure.engine.execution.step import Memo
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.pages import PageState
from tenure.engine.kv.pools import PageCounts, Pools
from tenure.engine.kv.tables import PageTables
from tenure.engine.scheduling.fairness import Fairness
from tenure.engine.scheduling.speculation import Speculator

# When there is no room, a waiting request can preempt another tenant, but only if that tenant would still hold this
# many times as much, relative to their weights. Near-equals would otherwise keep preempting each other.
_CROWDING = 2
_PASSING_PART = 1 / 16  # the fraction of the pools that requests admitted out of turn may take


@dataclass(slots=True, eq=False)
class Resident:
    """A sequence that holds pages in a decode worker."""

    holder: Holder
    assignment: Assignment
    length: int  # positions whose KV is in the pages, or is due by transfer
    generated: list[int]
    passed: bool  # it was admitted out of turn, past a tenant whose request did not fit
    tables: PageTables
    pages: PageCounts  # that it holds
    reach: int = 0  # the first position that it has no slot for
    verified: bool = False  # its transfer has passed G3, so it can generate
    awaits_token: bool = False  # the running step samples its next token, and `length` already counts that step
    stepped: int = 0  # the number of the last step in which it had a row
    memo: Memo = field(default_factory=Memo)
    speculator: Speculator | None = None  # made when a step first has room for drafts

    @property
    def tenant(self) -> str:
        return self.assignment.request.tenant

    @property
    def wants_row(self) -> bool:
        return self.verified and len(self.generated) + self.awaits_token < self.assignment.request.max_tokens


@dataclass(slots=True)
class _Load:
    """Some residents, oldest first, and the pages that they hold."""

    pages: PageCounts
    sequences: dict[Holder, Resident] = field(default_factory=dict)


class Residents:
    def __init__(self, pools: Pools, fairness: Fairness, places: int) -> None:
        self._pools = pools
        self._fairness = fairness
        self._places = places
        self._no_pages = [0 for _ in pools]
        self._all: dict[Holder, Resident] = {}  # oldest first
        self._loads: dict[str, _Load] = {}  # by tenant, for each tenant that has a resident
        self._crowds: dict[str, _Load] = {}  # the same, for the tenants that have several
        self._passers = _Load(self._no_pages)
        self.get = self._all.get

    def __iter__(self) -> Iterator[Resident]:
        return iter(self._all.values())

    @property
    def has_place(self) -> bool:
        return len(self._all) < self._places

    def add(self, resident: Resident) -> None:
        self._all[resident.holder] = resident
        own = self._loads.setdefault(resident.tenant, _Load(self._no_pages))
        for load in self._loads_with(resident):
            load.sequences[resident.holder] = resident
        if len(own.sequences) > 1:
            self._crowds[resident.tenant] = own

    def count_pages(self, resident: Resident, more: PageCounts) -> None:
        resident.pages = _plus(resident.pages, more)
        for load in self._loads_with(resident):
            load.pages = _plus(load.pages, more)

    def remove(self, resident: Resident) -> None:
        self.count_pages(resident, [-count for count in resident.pages])
        del self._all[resident.holder]
        for load in self._loads_with(resident):
            del load.sequences[resident.holder]
        if not (left := len(self._loads[resident.tenant].sequences)):
            del self._loads[resident.tenant]
        elif left == 1:
            del self._crowds[resident.tenant]

    def can_spare(self, needed: PageCounts) -> bool:
        """Whether these pages are free, with one to spare for each resident that may still grow."""
        count = len(self._all)
        spare = [min(count, max(0, count * p.group.most_pages - p.census[PageState.HELD])) for p in self._pools]
        return self._pools.have_free(_plus(needed, spare))

    def is_over_quota(self, tenant: str, more: PageCounts, others_than: int = 0) -> bool:
        """The gateway counts tokens, but each sequence holds whole pages. A tenant's only sequence always runs."""
        quota, load = self._fairness.policy(tenant).kv_tokens, self._load(tenant)
        is_over = quota is not None and max(_plus(load.pages, more)) * self._pools.page_size > quota
        return is_over and len(load.sequences) > others_than

    def may_pass(self, tenant: str, needed: PageCounts) -> bool:
        """Whether a light tenant may overtake one that does not fit. Overtaking stops once only overtakers remain."""
        loads = self._load(tenant), self._passers
        is_light = all(self._pools.fraction(_plus(load.pages, needed)) <= _PASSING_PART for load in loads)
        return is_light and len(self._passers.sequences) < len(self._all)

    def crowding_out(self, tenant: str, needed: PageCounts) -> Resident | None:
        """A resident that should make way for the tenant's waiting request, if there is one. See `_CROWDING`."""
        if not self._crowds:
            return None
        victim = self.youngest(max(self._crowds, key=self._part))
        left = self._part(victim.tenant, -1, [-count for count in victim.pages])
        return victim if left >= _CROWDING * self._part(tenant, 1, needed) else None

    def victim(self) -> Resident | None:
        """The resident to preempt: the youngest of the tenant that holds most, but never the oldest of all."""
        oldest = next(iter(self._all))
        tenants = [t for t, load in self._loads.items() if len(load.sequences) > 1 or oldest not in load.sequences]
        return self.youngest(max(tenants, key=self._part)) if tenants else None

    def youngest(self, tenant: str) -> Resident:
        return next(reversed(self._loads[tenant].sequences.values()))

    def _part(self, tenant: str, more_places: int = 0, more_pages: PageCounts = ()) -> float:
        """The tenant's fraction of the batch or of a pool, whichever is greatest, divided by its weight."""
        load = self._load(tenant)
        places, pages = len(load.sequences) + more_places, _plus(load.pages, more_pages or self._no_pages)
        return max(places / self._places, self._pools.fraction(pages)) / self._fairness.policy(tenant).weight

    def _load(self, tenant: str) -> _Load:
        return self._loads.get(tenant) or _Load(self._no_pages)

    def _loads_with(self, resident: Resident) -> list[_Load]:
        return [self._loads[resident.tenant], *([self._passers] if resident.passed else [])]


def _plus(counts: PageCounts, more: PageCounts) -> PageCounts:
    return list(map(operator.add, counts, more))
