"""Gives pages to the contexts that a prefill worker computes, and takes them back.

A context gets all of its pages at once or none, so that two half-served prompts cannot deadlock. Under a window it gets
only those for its next steps, and trades old ones for new as it goes. There, the pool is never promised to more
contexts than it can hold at their widest.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from tenure.engine.api import Adapter, Holder
from tenure.engine.execution.step import Run, Step
from tenure.engine.guards.admission import Assignment
from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.pools import PageCounts
from tenure.engine.kv.prefix_cache import CacheablePrompt, Prefix, PrefixCache
from tenure.engine.kv.tables import PageTable, PageTables, StateCopy
from tenure.engine.scheduling.resources import WorkerResources

_REWRITTEN_TOKENS = 16  # the most at a prompt's end that a chat template leaves out of the next turn


@dataclass(slots=True)
class PagedContext:
    """A context that has pages, and how far it has been computed."""

    holder: Holder
    tenant: str
    length: int
    cached: int  # the tokens that came from the prefix cache
    computed: int
    widths: PageCounts  # the most pages that each of its tables will have at a time
    tables: PageTables = ()
    adapter: Adapter | None = None
    copies: list[StateCopy] = field(default_factory=list)  # each is due when that many tokens are computed


class PrefillPages:
    def __init__(self, resources: WorkerResources, cache: PrefixCache, step_tokens: int) -> None:
        self._resources = resources
        self._pools = resources.pools
        self.is_bidirectional = resources.pools.is_bidirectional
        self._cache = cache
        self._step_pages = -(-step_tokens // self._pools.page_size)
        self._sliding = [pool for pool in self._pools if pool.group.window]
        self._contexts: dict[Holder, PagedContext] = {}

    def begin(
        self,
        assignment: Assignment,
        *,
        most_cached: int | None,
        avoid: Sequence[Collection[int]] = (),
        on_full: Callable[[], None] = lambda: None,
    ) -> PagedContext | None:
        """Returns None if the pages are not free yet, and calls `on_full` if no eviction can change that.

        With `most_cached` of None, the context neither uses the prefix cache nor leaves anything in it. `avoid` has,
        for each cache group, pages that it should not get if the pool has enough others.
        """
        request, holder, size = assignment.request, assignment.holder, self._pools.page_size
        prompt, found, places = None, list[Prefix](), list[int]()
        may_cache = self._cache.is_on and not self.is_bidirectional  # an encoder's KV depends on what follows it
        if most_cached is not None and request.cache_salt is not None and may_cache:
            prompt = CacheablePrompt(request.tenant, request.cache_salt, request.adapter_digest, request.prompt)
            found, shared_tokens = self._cache.find(prompt, most_cached)
            places = self._snapshot_places(len(request.prompt), len(found) * size, shared_tokens)
        start = len(found) * size
        widths = [self._width(pool, start, assignment.tokens) for pool in self._pools]
        needed = [
            1 + len(places) if pool.group.is_state else width - (len(found) - pool.group.first_page(start))
            for pool, width in zip(self._pools, widths, strict=True)
        ]
        avoided = [
            avoid[pool.index] if avoid and count + len(avoid[pool.index]) <= len(pool.pages) else ()
            for pool, count in zip(self._pools, needed, strict=True)
        ]
        if not self._can_promise(widths):
            on_full()
            return None
        wanted = [count + self._cache.count_offloaded(group, found) for group, count in enumerate(needed)]
        short = [pool for pool in self._pools if wanted[pool.index] > pool.free_outside(avoided[pool.index])]
        for pool in short:
            missing = wanted[pool.index] - pool.free_outside(avoided[pool.index])
            postponed = self._cache.make_room(pool.index, missing - (pool.soon_free - pool.free), keep=found)
            if wanted[pool.index] > pool.soon_free + postponed:
                on_full()
        if short:
            return None

        context = self._contexts[holder] = PagedContext(holder, request.tenant, assignment.tokens, start, start, widths)
        context.adapter = request.adapter
        shared = self._cache.share(holder, prompt, found) if prompt else self._pools.empty_tables(0)
        for pool, table, count, others in zip(self._pools, shared, needed, avoided, strict=True):
            own = pool.extend(holder, request.tenant, PageTable() if pool.group.is_state else table, count, others)
            if pool.group.is_state:  # a snapshot is read-only, so the sequence works on a copy
                state, *snapshots = own.pages
                context.copies += [StateCopy(holder, pool.index, source, state, start) for source in table.pages]
                context.copies += [
                    StateCopy(holder, pool.index, state, *one) for one in zip(snapshots, places, strict=True)
                ]
                own = PageTable((state,))
            context.tables += (own,)
        return context

    def prepare(self, context: PagedContext) -> int:
        """Returns how many tokens the context's next run may have. That is 0 while it waits for a scrub."""
        if self._sliding:
            self._slide(context)
        snapshots = (copy.tokens for copy in context.copies if copy.tokens > context.computed)
        return min(context.length, self._pools.reach(context.tables), *snapshots) - context.computed

    def next_chunk(self, room: int, affordable: float) -> int:
        """How many tokens a run gets, of the `room` that `prepare` gave. An encoder's prompt is never divided."""
        return room if self.is_bidirectional else min(room, max(1, int(affordable)))

    def add_run(self, context: PagedContext, run: Run, step: Step) -> None:
        """Adds the run to the step, with the copies that are due before it. Raises if G4 refuses any of that."""
        if context.adapter:
            run.adapter = context.adapter
            run.adapter_pages = self._resources.adapter_pages[context.holder]
        due = [copy for copy in context.copies if copy.tokens == run.start]
        for copy in due:
            self._resources.access.check_copy(self._pools, context.tenant, copy)
            self._pools[copy.group].mark_copied(copy.source, copy.target)
        if self.is_bidirectional:
            self._resources.access.check_whole(run, context.length)
        self._resources.access.check(self._pools, run)
        step.copies += due
        step.runs.append(run)

    def ran(self, run: Run) -> None:
        self._pools.mark_written(run.tables, run.start, run.end)
        self._contexts[run.holder].computed = run.end

    def end(self, holder: Holder, *, donate: bool) -> None:
        """With `donate`, the full pages of its prompt stay in the prefix cache."""
        if self._contexts.pop(holder, None):
            self._cache.leave(holder, donate=donate)
            self._resources.scrubber.retire(*self._pools.take_all(holder))

    def _snapshot_places(self, length: int, start: int, shared_tokens: int) -> list[int]:
        """The positions from which later prompts are likely to go on, as many as the pools can hold.

        A chat's next turn leaves this prompt a little before its end. Others with the same system prompt leave it
        where an earlier one did. An equal prompt computes only its last token.
        """
        size, pools = self._pools.page_size, [self._pools[group] for group in self._pools.state_groups]
        wanted = (position // size * size for position in (length - _REWRITTEN_TOKENS, shared_tokens, length - 1))
        room = min((pool.usable for pool in pools), default=0) - 1 - bool(start)  # less its own state and its hit's
        return [place for place in dict.fromkeys(wanted) if place > start][: max(0, room)]

    def _width(self, pool: PagePool, start: int, end: int) -> int:
        return min(len(pool.group.pages(start, end)), pool.group.most_pages + self._step_pages, len(pool.pages))

    def _can_promise(self, widths: PageCounts) -> bool:
        promised = [widths, *(context.widths for context in self._contexts.values())] if self._sliding else []
        return all(sum(own[pool.index] for own in promised) <= len(pool.pages) for pool in self._sliding)

    def _slide(self, context: PagedContext) -> None:
        self._cache.slide(context.holder, context.computed)
        tables, behind = self._pools.slide(context.holder, context.tables, context.computed)
        self._resources.scrubber.retire(*behind)
        counts = list(self._pools.lacking(tables, context.length))
        for pool in self._sliding:
            wanted = min(counts[pool.index], context.widths[pool.index] - len(tables[pool.index].pages))
            self._cache.make_room(pool.index, wanted - pool.soon_free)
            counts[pool.index] = min(wanted, pool.free)
        context.tables = self._pools.extend(context.holder, context.tenant, tables, counts)
