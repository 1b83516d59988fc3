"""Keeps the full pages of past prompts in the prefill pool, for their own tenant to use again."""

import itertools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tenure.engine.api import Holder
from tenure.engine.audit.records.digests import Digests
from tenure.engine.guards.admission import Admitted
from tenure.engine.guards.namespace import Namespace
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.recorder import Recorder
from tenure.engine.kv.tables import Holding, PageRef, PageTable


@dataclass(eq=False, slots=True)
class Entry:
    """One cached page. Its key includes the entry before it, so it stands for a whole prefix."""

    key: Hashable
    tenant: str
    writer: Holder
    ref: PageRef
    digest: str
    used: int = 0


class PrefixCache:
    def __init__(
        self,
        pool: PagePool,
        recorder: Recorder,
        scrubber: Scrubber,
        namespace: Namespace,
        digests: Digests,
        lifetime_ticks: int,
    ) -> None:
        self._pool = pool
        self._recorder = recorder
        self._scrubber = scrubber
        self._namespace = namespace
        self._digests = digests
        self._lifetime = lifetime_ticks
        self._now = 0
        self._entries: dict[Hashable, Entry] = {}
        self._pages = Counter[str]()  # by tenant
        self._quotas: Mapping[str, int] = {}
        # The entries that no sequence holds, in LRU order. An entry always precedes its parent, so it is evicted first.
        self._idle = OrderedDict[Entry, None]()
        self._idle_of = defaultdict[str, OrderedDict[Entry, None]](OrderedDict)  # the same, by tenant

    def find(self, request: Admitted, limit: int) -> list[Entry]:
        """The longest cached prefix of the prompt, in whole pages, of at most `limit` tokens."""
        found: list[Entry] = []
        for tokens in self._pages_of(request, limit):
            if not (entry := self._entries.get(self._key(request, found, tokens))):
                break
            found.append(entry)
        return found

    def make_room(self, pages: int, keep: Sequence[Entry]) -> None:
        """Evicts up to `pages` pages. They are free once they have been scrubbed."""
        kept = set(keep)
        self._evict(list(itertools.islice((entry for entry in self._idle if entry not in kept), pages)))

    def share(self, holder: Holder, request: Admitted, found: Sequence[Entry]) -> PageTable:
        table = tuple(entry.ref for entry in found)
        for entry in found:
            self._idle.pop(entry, None)
            self._idle_of[entry.tenant].pop(entry, None)
        self._pool.share(holder, table)
        pages = self._pages_of(request, len(table) * self._pool.page_size)
        own_digests = self._digests.prefixes(request.tenant, request.cache_salt, pages)
        self._recorder.shared(holder, table, own_digests, [entry.digest for entry in found])
        return table

    def leave(self, holder: Holder, request: Admitted, found: Sequence[Entry], *, donate: bool) -> None:
        """Drops the holder's shares. With `donate`, the prompt's other full pages are added to the cache."""
        path, left = list(found), [entry.ref for entry in found]
        full = self._pool.full_pages(holder) if donate else {}
        pages = list(self._pages_of(request, len(request.prompt))) if full else []
        digests = self._digests.prefixes(request.tenant, request.cache_salt, pages)
        for index, digest in enumerate(digests[len(found) :], len(found)):
            key = self._key(request, path, pages[index])
            if key not in self._entries:  # otherwise an equal prompt has cached this page already, with the same bits
                if index not in full:
                    break
                self._entries[key] = Entry(key, request.tenant, holder, full[index], digest)
                self._pages[request.tenant] += 1
                left.append(full[index])
            path.append(self._entries[key])

        if left:
            self._pool.unshare(holder, tuple(left))
        for entry in reversed(path):
            entry.used = self._now
            if not self._pool.pages[entry.ref.page].sharers:
                for idle in (self._idle, self._idle_of[entry.tenant]):
                    idle[entry] = None
                    idle.move_to_end(entry)
        self._trim(request.tenant)

    def tick(self) -> None:
        self._now += 1
        self._evict(list(itertools.takewhile(lambda entry: self._now - entry.used > self._lifetime, self._idle)))

    def purge(self) -> None:
        self._evict(list(self._idle))

    def set_quotas(self, tokens: Mapping[str, int]) -> None:
        self._quotas = tokens
        for tenant in tokens:
            self._trim(tenant)

    def _trim(self, tenant: str) -> None:
        if tenant in self._quotas and (over := self._pages[tenant] - self._quotas[tenant] // self._pool.page_size) > 0:
            self._evict(list(itertools.islice(self._idle_of[tenant], over)))

    def _pages_of(self, request: Admitted, limit: int) -> Iterator[tuple[int, ...]]:
        size = self._pool.page_size
        if request.cache_salt is not None and self._lifetime:
            for end in range(size, min(limit, len(request.prompt)) + 1, size):
                yield request.prompt[end - size : end]

    def _key(self, request: Admitted, path: Sequence[Entry], tokens: tuple[int, ...]) -> Hashable:
        return self._namespace.key(request.tenant, request.cache_salt or "", path[-1] if path else None, tokens)

    def _evict(self, entries: Iterable[Entry]) -> None:
        by_writer = defaultdict(list)
        for entry in entries:
            del self._entries[entry.key], self._idle[entry], self._idle_of[entry.tenant][entry]
            self._pages[entry.tenant] -= 1
            by_writer[entry.writer].append(entry.ref)
        for writer, refs in by_writer.items():
            self._scrubber.retire(Holding(writer, tuple(sorted(refs))))
