"""What a scheduler works with: its pools and its guards."""

from collections import Counter
from dataclasses import dataclass, field

from tenure.engine.api import Holder, WorkerStatus
from tenure.engine.guards.access import AccessChecker
from tenure.engine.guards.admission import Admission
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.tables import PageRef
from tenure.engine.offload.tier_cache import TierCache


@dataclass(frozen=True)
class WorkerResources:
    name: str
    number: int  # unique among all workers whose chains are replayed together
    tenant: str | None  # set if the worker is dedicated to one tenant
    role: str  # prefill or decode
    fingerprint: str
    pools: Pools
    admission: Admission
    access: AccessChecker
    scrubber: Scrubber
    counts: Counter[str] = field(default_factory=Counter)
    adapter_pages: dict[Holder, tuple[PageRef, ...]] = field(default_factory=dict)  # of the sequences that have any
    tiers: list[TierCache] = field(default_factory=list)  # of a prefill worker, the fastest first

    def status(self) -> WorkerStatus:
        pools = self.pools.with_adapters
        census = {pool.group.name: {state.value: n for state, n in pool.census.items()} for pool in pools}
        first = self.pools[0]
        return WorkerStatus(
            name=self.name,
            pool=self.role,
            page_size=self.pools.page_size,
            pages=census[first.group.name],
            runs=first.runs(),
            cache_groups=census,
            drafted=self.counts["drafted"],
            drafts_kept=self.counts["drafts_kept"],
            model=self.admission.model,
            tiers={cache.tier.name: cache.status() for cache in self.tiers},
            pool_bytes=sum(len(pool.pages) * pool.group.page_bytes for pool in self.pools),
        )
