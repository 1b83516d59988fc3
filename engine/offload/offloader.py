"""A prefill worker's tiers, as its prefix cache and its scheduler see them."""

from collections.abc import Callable, Mapping, Sequence

from tenure.engine.api import Holder, TenantPolicy
from tenure.engine.execution.step import Departure, Step, StepResult
from tenure.engine.guards import GuardTripped
from tenure.engine.guards.access import AccessChecker
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.prefix_cache import CachedPage, Prefix
from tenure.engine.kv.transfer import Manifest
from tenure.engine.offload.loader import Loader, Wanted
from tenure.engine.offload.tier import TierPage
from tenure.engine.offload.tier_cache import Shipment, TierCache


class Offloader:
    """A page that comes back leaves its copy in the tier, so a chat's history is copied out once, not at each turn."""

    def __init__(
        self,
        caches: Sequence[TierCache],
        loader: Loader,
        *,
        pools: Pools,
        access: AccessChecker,
        fingerprint: str,
        mint_id: Callable[[], int],
    ) -> None:
        """`caches` has the fastest tier first. Without any, this does nothing."""
        self.loader = loader
        self._caches = caches
        self._pools = pools
        self._access = access
        self._fingerprint = fingerprint
        self._mint_id = mint_id
        self._shipments: list[Shipment] = []  # for the next step to copy out
        self._policies: Mapping[str, TenantPolicy] = {}
        for cache in caches:
            cache.on_written = loader.read_more

    def has(self, prefix: Prefix, group: int) -> bool:
        return self._source(prefix, group) is not None

    def touch(self, prefix: Prefix, group: int, now: int) -> None:
        if source := self._source(prefix, group):
            source.touch(source.pages[prefix, group], now)

    def take(self, pages: Sequence[CachedPage]) -> None:
        offered = []
        for page in pages:
            pool = self._pools[page.group]
            try:
                self._access.check_cached(pool, page.tenant, page.ref, page.tokens)
            except GuardTripped:  # on its way back it would pass for a whole page of that prefix
                self._caches[0].results["damaged"] += 1
                continue
            offered.append(
                TierPage(
                    prefix=page.prefix,
                    group=page.group,
                    manifest=self._manifest(page, page.writer),
                    size=pool.group.page_bytes,
                    used=page.used,
                    push_out=self._caches[0].push_out,
                    ref=page.ref,
                )
            )
        self._shipments += self._caches[0].reserve(offered)

    def load(self, holder: Holder, pages: Sequence[CachedPage]) -> None:
        wanted = []
        for page in pages:
            if not (source := self._source(page.prefix, page.group)):
                raise LookupError("A page that the prefix cache has just found is in no tier.")
            copy = source.pages[page.prefix, page.group]
            wanted.append(Wanted(source, copy, self._manifest(page, copy.manifest.holder), page.ref))
        self.loader.begin(holder, self._mint_id(), wanted)

    def trim(self, group: int, tenant: str, allowed: int) -> None:
        for cache in reversed(self._caches):
            cache.drop_oldest(group, tenant, sum(one.counts[group, tenant] for one in self._caches) - allowed)

    def tick(self, *, used_before: int) -> None:
        self.loader.tick()
        for cache in self._caches:
            cache.tick(used_before=used_before)

    def purge(self) -> None:
        for cache in self._caches:
            cache.drop(cache.pages.values())

    def set_policies(self, policies: Mapping[str, TenantPolicy]) -> None:
        self._policies = policies
        for cache in self._caches:
            cache.tier.policies = policies

    def plan_departures(self, step: Step) -> None:
        """Adds the pages that were evicted while the step was planned. It copies them out before it scrubs them."""
        for shipment in self._shipments:
            for page, move in zip(shipment.pages, shipment.moves(shipment.sources), strict=True):
                step.offloads.append(
                    Departure(move.transfer, page.manifest, move.group, move.ref, move.position, move.slots)
                )

    def apply(self, result: StepResult) -> None:
        shipments, self._shipments = self._shipments, []
        frames = iter(result.offloaded)
        for shipment in shipments:
            shipment.target.receive(shipment, [next(frames) for _ in shipment.pages])
        landed = self.loader.landed() if result.facts.received else []
        for cache in self._caches:  # a second copy would count against a quota, and push out another prompt
            cache.drop([one.page for one in landed if one.source is cache and self._has_quota(one.expected.tenant)])

    def _has_quota(self, tenant: str) -> bool:
        return tenant in self._policies and self._policies[tenant].cache_tokens is not None

    def _source(self, prefix: Prefix, group: int) -> TierCache | None:
        return next((one for one in self._caches if (prefix, group) in one.pages and self.loader.may_ask(one)), None)

    def _manifest(self, page: CachedPage, holder: Holder) -> Manifest:
        """The keyed digest stands for the tenant, the salt, the adapter and every token up to the page's end."""
        return Manifest(page.tenant, holder, self._fingerprint, page.tokens, bytes.fromhex(page.digest), page.adapter)
