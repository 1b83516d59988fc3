"""A tier's room, which all models and cache groups of a process share, and each tenant's fair share of it."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tenure.engine.api import TenantPolicy
from tenure.engine.kv.prefix_cache import Prefix
from tenure.engine.kv.tables import PageRef
from tenure.engine.kv.transfer import Manifest
from tenure.engine.offload.store import Store

TierName = Literal["host", "disk"]

_MOST_UNWRITTEN_BYTES = 512 << 20


@dataclass(eq=False, slots=True)
class TierPage:
    prefix: Prefix
    group: int
    manifest: Manifest  # its `tokens` and its digest are those of the prefix
    size: int  # in bytes
    used: int  # the tick of its last use
    push_out: Callable[[Sequence["TierPage"]], None]  # of the worker that has it
    ref: PageRef  # until it has its own, that of the page that it copies
    transfers: int = 0  # into it or out of it. It is not released before they have ended (G5).
    is_written: bool = False
    is_dropped: bool = False


class Tier:
    def __init__(self, name: TierName, size: int, store: Store) -> None:
        self.name = name
        self.size = size  # in bytes, as are all the counts here
        self.store = store
        self.used = 0
        self.unwritten = 0  # of the pages that are on their way in
        self.policies: Mapping[str, TenantPolicy] = {}
        self._used_by = Counter[str]()
        self._pages: dict[str, OrderedDict[TierPage, None]] = {}  # by tenant, in LRU order

    def pages_of(self, tenant: str) -> Mapping[TierPage, None]:
        return self._pages.get(tenant, {})

    def admit(self, pages: Sequence[TierPage]) -> list[TierPage]:
        """Returns those that it has made room for. The last come first, since a prompt's first page is the last."""
        admitted, leaving = list[TierPage](), dict[Callable[[Sequence[TierPage]], None], list[TierPage]]()
        capacity = min(self.size, self.store.capacity)
        for page in reversed(pages):
            if page.size > self.size or (self.unwritten and self.unwritten + page.size > _MOST_UNWRITTEN_BYTES):
                continue
            while self.used + page.size > capacity and (victim := self._victim(page)):
                self.remove(victim)
                leaving.setdefault(victim.push_out, []).append(victim)
            # An idle store is tried with one page, because only a write shows that a full disk has room again.
            if self.used + page.size <= (capacity if self.unwritten else self.size):
                self.used += page.size
                self.unwritten += page.size
                self._used_by[page.manifest.tenant] += page.size
                admitted.append(page)
        for page in reversed(admitted):
            self._pages.setdefault(page.manifest.tenant, OrderedDict())[page] = None
        for push_out, victims in leaving.items():
            push_out(victims)
        return admitted

    def touch(self, page: TierPage) -> None:
        self._pages[page.manifest.tenant].move_to_end(page)

    def remove(self, page: TierPage) -> None:
        if page not in self.pages_of(tenant := page.manifest.tenant):
            return
        del self._pages[tenant][page]
        self.used -= page.size
        self._used_by[tenant] -= page.size
        if not self._used_by[tenant]:
            del self._pages[tenant], self._used_by[tenant]

    def _victim(self, newcomer: TierPage) -> TierPage | None:
        """The oldest page of the tenant that would have most for its weight. In a full tier, that is over its share."""
        own = newcomer.manifest.tenant

        def load(tenant: str) -> float:
            policy = self.policies.get(tenant)
            return (self._used_by[tenant] + newcomer.size * (tenant == own)) / (policy.weight if policy else 1)

        heaviest = max([own, *self._used_by], key=load)
        return next((page for page in self.pages_of(heaviest) if not page.transfers), None)
