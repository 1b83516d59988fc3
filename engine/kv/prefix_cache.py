"""Keeps the pages of past prompts in the prefill pools, for their own tenant to use again.

Prompts form a tree of prefixes, each one page of tokens longer than its parent. Any cache group may have a page for a
prefix: the KV of those tokens, or a snapshot of the state after them. Each group's pages are evicted on their own.
A page that is evicted for its room may go on to a tier (engine/offload/), where the same prefix stands for it.
"""

import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from tenure.engine.api import Holder
from tenure.engine.audit.records.digests import Digests
from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.tables import Holding, PageRef, PageTable, PageTables

STATES_FOR_CACHING = 3  # a prompt's own, the snapshot that it started from, and the one that it leaves
_MOST_OFFLOADED_BYTES = 128 << 20  # at a time, so that copying them out makes no step long

KeyMaker = Callable[[str, str, str | None, Hashable, tuple[int, ...]], Hashable]  # see the guard `Namespace`


class CacheablePrompt(NamedTuple):
    tenant: str
    salt: str
    adapter: str | None  # its digest
    tokens: tuple[int, ...]


@dataclass(eq=False, slots=True)
class Prefix:
    """Its key includes its parent, so it stands for all of its tokens."""

    key: Hashable
    parent: "Prefix | None"
    pages: dict[int, "CachedPage"] = field(default_factory=dict)  # by cache group
    dependants: int = 0  # longer prefixes, running prompts that end here, and pages in tiers


@dataclass(eq=False, slots=True)
class CachedPage:
    prefix: Prefix
    group: int
    tenant: str
    writer: Holder
    ref: PageRef
    digest: str
    tokens: int  # of the prefix
    adapter: str | None
    used: int = 0


class Tiers(Protocol):
    """Where pages go when the pool needs their room."""

    def has(self, prefix: Prefix, group: int) -> bool: ...

    def touch(self, prefix: Prefix, group: int, now: int) -> None: ...

    def take(self, pages: Sequence[CachedPage]) -> None:
        """These pages are about to be released."""

    def load(self, holder: Holder, pages: Sequence[CachedPage]) -> None:
        """Starts to fill these pages, which the holder has just been allocated."""

    def trim(self, group: int, tenant: str, allowed: int) -> None: ...

    def tick(self, *, used_before: int) -> None:
        """Drops the pages that were last used before that tick."""

    def purge(self) -> None: ...


@dataclass(slots=True)
class _Visit:
    """A running prompt's way through the tree."""

    tenant: str
    adapter: str | None
    path: list[Prefix]  # one for each full page of the prompt
    digests: list[str]
    shared: list[dict[int, PageRef]]  # for each cache group, by index in `path`


class PrefixCache:
    def __init__(
        self, pools: Pools, retire: Callable[[Holding], None], key: KeyMaker, digests: Digests, lifetime_ticks: int
    ) -> None:
        """`retire` releases the pages that are evicted."""
        self.tiers: Tiers | None = None
        self._pools = pools
        self._retire = retire
        self._key = key
        self._digests = digests
        self._lifetime = lifetime_ticks
        self._now = 0
        self._prefixes: dict[Hashable, Prefix] = {}
        self._visits: dict[Holder, _Visit] = {}
        self._counts = Counter[tuple[int, str]]()  # of pages, by cache group and tenant
        self._quotas: Mapping[str, int] = {}
        # Each group's pages that no sequence holds, in LRU order. Of one prompt's pages, the last is evicted first.
        self._idle = [OrderedDict[CachedPage, None]() for _ in pools]
        self._idle_of = defaultdict[tuple[int, str], OrderedDict[CachedPage, None]](OrderedDict)

    @property
    def is_on(self) -> bool:
        has_room = all(self._pools[group].usable >= STATES_FOR_CACHING for group in self._pools.state_groups)
        return has_room and self._lifetime > 0

    def find(self, prompt: CacheablePrompt, limit: int) -> tuple[list[Prefix], int]:
        """The path to the longest prefix of at most `limit` tokens from which every cache group can go on.

        Also returns how many tokens the prompt shares with any earlier one, in whole pages.
        """
        path: list[Prefix] = []
        hit, last_missing = 0, [-1 for _ in self._pools]
        for index, tokens in enumerate(self._pages_of(prompt, limit)):
            key = self._key(prompt.tenant, prompt.salt, prompt.adapter, path[-1] if path else None, tokens)
            if not (prefix := self._prefixes.get(key)):
                break
            path.append(prefix)
            last_missing = [last if self._has(prefix, group) else index for group, last in enumerate(last_missing)]
            if all(last_missing[pool.index] < _needed(pool, len(path)).start for pool in self._pools):
                hit = len(path)
        return path[:hit], len(path) * self._pools.page_size

    def count_offloaded(self, group: int, found: Sequence[Prefix]) -> int:
        """How many free pages a hit needs, for those that must come back from a tier."""
        return sum(group not in found[index].pages for index in _needed(self._pools[group], len(found)))

    def make_room(self, group: int, pages: int, keep: Sequence[Prefix] = ()) -> int:
        """Evicts up to `pages` pages, but none that a hit on `keep` needs. They are free once they are scrubbed.

        Returns how many of them it has left for later steps, since one step offloads only so much.
        """
        kept = {keep[index].pages.get(group) for index in _needed(self._pools[group], len(keep))}
        chosen = list(itertools.islice((page for page in self._idle[group] if page not in kept), max(0, pages)))
        leaving = chosen
        if self.tiers and chosen:
            leaving = chosen[: max(1, _MOST_OFFLOADED_BYTES // self._pools[group].group.page_bytes)]
            self._touch_offloaded(self.tiers, keep)
            self.tiers.take(leaving)
        self._evict(leaving)
        return len(chosen) - len(leaving)

    def share(self, holder: Holder, prompt: CacheablePrompt, found: Sequence[Prefix]) -> PageTables:
        """Starts a prompt from what `find` gave. For a state, the table has the snapshot, which must be copied.

        For each page that is in a tier, the table has one of the holder's own, which the tiers begin to fill.
        """
        pages, path = list(self._pages_of(prompt, len(prompt.tokens))), list[Prefix]()
        for tokens in pages:
            parent = path[-1] if path else None
            if (key := self._key(prompt.tenant, prompt.salt, prompt.adapter, parent, tokens)) not in self._prefixes:
                self._prefixes[key] = Prefix(key, parent)
                if parent:
                    parent.dependants += 1
            path.append(self._prefixes[key])
        if path:
            self.keep(path[-1])
        digests = self._digests.prefixes(prompt.tenant, prompt.salt, prompt.adapter, pages)
        visit = self._visits[holder] = _Visit(prompt.tenant, prompt.adapter, path, digests, [])
        unfilled = list[CachedPage]()
        tables = tuple(self._start_table(pool, holder, visit, len(found), unfilled) for pool in self._pools)
        if self.tiers and unfilled:
            self._touch_offloaded(self.tiers, found)
            self.tiers.load(holder, unfilled)
        return tables

    def slide(self, holder: Holder, position: int) -> None:
        """Takes over the pages that are behind the holder's windows, once its next step starts at `position`."""
        if visit := self._visits.get(holder):
            for pool in self._pools:
                if first := pool.group.first_page(position):
                    self._hand_over(pool, holder, visit, range(min(first, len(visit.path))), donate=True, goes_on=True)

    def leave(self, holder: Holder, *, donate: bool) -> None:
        """Drops the holder's shares. With `donate`, its other full pages of the prompt are added to the cache."""
        if not (visit := self._visits.pop(holder, None)):
            return
        for pool in self._pools:
            self._hand_over(pool, holder, visit, range(len(visit.path)), donate=donate, goes_on=False)
        if visit.path:
            self.let_go(visit.path[-1])

    def keep(self, prefix: Prefix) -> None:
        """The prefix stays in the tree until `let_go`, even without a page in the pool."""
        prefix.dependants += 1

    def let_go(self, prefix: Prefix) -> None:
        prefix.dependants -= 1
        self._prune(prefix)

    def tick(self) -> None:
        self._now += 1
        for idle in self._idle:
            self._evict(list(itertools.takewhile(lambda page: self._now - page.used > self._lifetime, idle)))
        if self.tiers:
            self.tiers.tick(used_before=self._now - self._lifetime)

    def purge(self) -> None:
        self._evict([page for idle in self._idle for page in idle])
        if self.tiers:
            self.tiers.purge()

    def set_quotas(self, tokens: Mapping[str, int]) -> None:
        self._quotas = tokens
        for pool, tenant in itertools.product(self._pools, tokens):
            self._trim(pool.index, tenant)

    def _pages_of(self, prompt: CacheablePrompt, limit: int) -> Iterable[tuple[int, ...]]:
        size = self._pools.page_size
        return (prompt.tokens[end - size : end] for end in range(size, min(limit, len(prompt.tokens)) + 1, size))

    def _has(self, prefix: Prefix, group: int) -> bool:
        return group in prefix.pages or (self.tiers is not None and self.tiers.has(prefix, group))

    def _touch_offloaded(self, tiers: Tiers, found: Sequence[Prefix]) -> None:
        for pool in self._pools:
            for index in reversed(_needed(pool, len(found))):
                tiers.touch(found[index], pool.index, self._now)

    def _page(self, visit: _Visit, index: int, group: int, holder: Holder, ref: PageRef) -> CachedPage:
        return CachedPage(
            prefix=visit.path[index],
            group=group,
            tenant=visit.tenant,
            writer=holder,
            ref=ref,
            digest=visit.digests[index],
            tokens=(index + 1) * self._pools.page_size,
            adapter=visit.adapter,
        )

    def _start_table(
        self, pool: PagePool, holder: Holder, visit: _Visit, hit: int, unfilled: list[CachedPage]
    ) -> PageTable:
        """Adds to `unfilled` the pages that it allocates."""
        table = PageTable(first=pool.group.first_page(hit * self._pools.page_size))
        visit.shared.append({})
        for is_here, run in itertools.groupby(_needed(pool, hit), lambda index: pool.index in visit.path[index].pages):
            indices = list(run)
            if is_here:
                table = PageTable(table.pages + self._share(pool, holder, visit, indices), table.first)
            else:
                table = pool.extend(holder, visit.tenant, table, len(indices))
                added = zip(indices, table.pages[-len(indices) :], strict=True)
                unfilled += [self._page(visit, index, pool.index, holder, ref) for index, ref in added]
        return table

    def _share(self, pool: PagePool, holder: Holder, visit: _Visit, indices: Sequence[int]) -> tuple[PageRef, ...]:
        cached = [visit.path[index].pages[pool.index] for index in indices]
        for page in cached:
            self._idle[pool.index].pop(page, None)
            self._idle_of[pool.index, page.tenant].pop(page, None)
        refs = tuple(page.ref for page in cached)
        visit.shared[pool.index].update(zip(indices, refs, strict=True))
        pool.share(holder, refs)
        pool.recorder.shared(
            Holding(holder, pool.index, refs),
            (indices[0] + 1) * self._pools.page_size - pool.group.slots,
            digests=[visit.digests[index] for index in indices],
            source_digests=[page.digest for page in cached],
        )
        return refs

    def _hand_over(
        self, pool: PagePool, holder: Holder, visit: _Visit, indices: range, *, donate: bool, goes_on: bool
    ) -> None:
        group, shared = pool.index, visit.shared[pool.index]
        left = {index: shared.pop(index) for index in list(shared) if index in indices}
        source = list(left)
        for index, ref in pool.full_pages(holder).items() if donate else ():
            # If the prefix has a page already, an equal prompt has left it there, with the same bits.
            if index in indices and group not in (prefix := visit.path[index]).pages:
                prefix.pages[group] = self._page(visit, index, group, holder, ref)
                self._counts[group, visit.tenant] += 1
                left[index] = ref
        if left:
            pool.unshare(Holding(holder, group, tuple(left.values()), goes_on))
        used = sorted(left if goes_on or pool.group.is_state else indices, reverse=True)
        if pool.group.is_state:  # a chat's newer snapshots should outlast the one that its turn started from
            used.sort(key=lambda index: index not in source)
        for index in used:
            if page := visit.path[index].pages.get(group):
                page.used = self._now
                if not pool.pages[page.ref.page].sharers:
                    for idle in (self._idle[group], self._idle_of[group, page.tenant]):
                        idle[page] = None
                        idle.move_to_end(page)
        self._trim(group, visit.tenant)

    def _trim(self, group: int, tenant: str) -> None:
        """A quota holds for each cache group alone, in the pool and the tiers together.

        It allows the same part of the states as of the first pool.
        """
        if tenant in self._quotas:
            pool, allowed = self._pools[group], self._quotas[tenant] // self._pools.page_size
            if pool.group.is_state:
                allowed = -(-allowed * len(pool.pages) // len(self._pools[0].pages))
            over = self._counts[group, tenant] - allowed
            self._evict(list(itertools.islice(self._idle_of[group, tenant], max(0, over))))
            if self.tiers:
                self.tiers.trim(group, tenant, allowed - self._counts[group, tenant])

    def _evict(self, pages: Iterable[CachedPage]) -> None:
        by_writer = defaultdict(list)
        for page in pages:
            del (
                page.prefix.pages[page.group],
                self._idle[page.group][page],
                self._idle_of[page.group, page.tenant][page],
            )
            self._counts[page.group, page.tenant] -= 1
            self._prune(page.prefix)
            by_writer[page.group, page.writer].append(page.ref)
        for (group, writer), refs in by_writer.items():
            self._retire(self._pools[group].evicted(writer, refs))

    def _prune(self, prefix: Prefix | None) -> None:
        """Forgets the tokens of each prefix that leads to no page."""
        while prefix and not prefix.pages and not prefix.dependants:
            del self._prefixes[prefix.key]
            if prefix := prefix.parent:
                prefix.dependants -= 1


def _needed(pool: PagePool, hit: int) -> range:
    """The prefixes whose pages the pool needs, for a hit on that many pages of tokens."""
    size = pool.group.page_size
    return range(pool.group.kept(hit * size).start // size, hit) if hit else range(0)
