"""The ground truth against which forensics is checked: which requests really read which others' data.

Every KV slot gets a tag that says who wrote it. Wrappers around a pool's memory and its model runner write, copy and
zero the tags together with the KV. This module shares no code with the recorder or replay, and never reads the log.
Each page of an adapter gets a tag too, when it is packed.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenure.engine.api import Adapter, Holder, pages_for
from tenure.engine.assembly import AdapterFormat, ModelRuntime
from tenure.engine.execution.executor import Executor, Runner
from tenure.engine.execution.step import Run, RunResult
from tenure.engine.kv.groups import CacheGroup, adapter_group
from tenure.kernels.pool import Memory, Payload

_TAG = np.dtype([("author", "<i4"), ("position", "<i4")])  # all zero in a slot that nobody wrote
_REJECTED = -2  # the position of a rejected draft, which is in place nowhere


class Author(NamedTuple):
    """The attempt that wrote a slot, and what it had read at that time."""

    holder: Holder
    sources: frozenset[int]  # the other requests, and the wrong adapters, whose data it had read by then
    blank: bool  # it had read a slot that nobody wrote, or one out of place
    # The sources whose data surely reached it. The others were read only by an earlier attempt, and not for any token
    # that was carried over to this one.
    certain: frozenset[int] = frozenset()

    @property
    def request(self) -> int:
        return self.holder.request


class Truth:
    def __init__(self) -> None:
        self.tenants: dict[int, str] = {}
        self._prompts: dict[int, Sequence[int]] = {}
        self._namespaces: dict[int, tuple[str, str | None, str | None]] = {}
        self._asked: dict[int, Adapter | None] = {}
        self._adapters: dict[tuple[str | None, str], int] = {}  # a number from 1 up, by owner and digest
        self._next_adapter = itertools.count(1)
        self._sources = defaultdict[int, set[int]](set)
        self._blank: set[int] = set()
        self._reach: dict[tuple[int, int], int] = {}  # for each (request, attempt), how many positions it last read
        self._attempts: dict[Holder, Author] = {}
        self._hits: dict[Holder, tuple[int, dict[int, int]]] = {}
        self._authors = [Author(Holder(0, 0, 0), frozenset(), True)]
        self._numbers: dict[Author, int] = {}
        self._inherited: dict[Holder, int] = {}  # how many tokens of output each attempt began with
        self._carried = defaultdict[int, list[frozenset[int]]](list)  # the sources behind each token of an output

    def expect(
        self,
        request: int,
        tenant: str,
        prompt: Sequence[int],
        cache_salt: str | None = "",
        adapter: Adapter | None = None,
    ) -> None:
        self.tenants[request], self._prompts[request] = tenant, prompt
        self._namespaces[request] = tenant, cache_salt, adapter.digest if adapter else None
        self._asked[request] = adapter

    def adapter_source(self, owner: str | None, digest: str) -> int:
        """What stands for an adapter among sources. It is negative, so no request has it."""
        source = -self._adapters.setdefault((owner, digest), next(self._next_adapter))
        if owner is not None:
            self.tenants[source] = owner
        return source

    def used(self, run: Run, tags: NDArray[np.void]) -> bool:
        """The run used adapter pages with these tags. Returns whether its attempt's `Author` changed."""
        request, asked = run.holder.request, self._asked[run.holder.request]
        before = self._attempts.setdefault(run.holder, Author(run.holder, frozenset(), False))
        # The right bytes are right if they are the tenant's own, or offered to all.
        right = [self.adapter_source(owner, asked.digest) for owner in (self.tenants[request], None)] if asked else []
        used = tags["author"].tolist()
        is_whole = tags["position"].tolist() == list(range(pages_for(asked.rank) if asked else 0))
        sources = {source for source in used if source and source in self.tenants and source not in right}
        blank = before.blank or not (is_whole and all(source in right for source in used))
        self._attempts[run.holder] = Author(run.holder, before.sources | sources, blank, before.certain | sources)
        if not run.holder.is_recheck:
            self._sources[request] |= sources
            self._blank |= {request} if blank else set()
        return self._attempts[run.holder] != before

    def carry(self, holder: Holder, sources: frozenset[int]) -> None:
        """The dispatcher has taken a token that came from those sources, and later attempts will begin with it."""
        carried = self._carried[holder.request]
        carried.append(sources.union(*carried[-1:]))

    def source_tenants(self, request: int) -> set[str]:
        """The other tenants whose data the request read, directly or not."""
        return {self.tenants[source] for source in self._sources[request]} - {self.tenants[request]}

    def sources(self, request: int) -> set[int]:
        return self._sources[request]

    def verdict(self, request: int, delivering_attempts: Iterable[int] = (0,)) -> str:
        if self._sources[request]:
            return "exposed" if self.source_tenants(request) else "crossed"
        length = len(self._prompts[request])
        unread = any(self._reach.get((request, attempt), 0) < length for attempt in delivering_attempts)
        return "blank" if unread or request in self._blank else "clean"

    def tags_for(self, run: Run) -> NDArray[np.void]:
        """Returns the tags for the slots that the run writes. They reflect all that its attempt has read so far."""
        request = run.holder.request
        author = self._attempts.setdefault(run.holder, Author(run.holder, frozenset(), False))
        # Output tokens may come from earlier attempts, so their slots also depend on whatever those attempts read.
        tags, prompt = np.empty(run.end - run.start, _TAG), len(self._prompts[request])
        inherited, sources = len(run.generated), frozenset(self._sources[request])
        if run.holder.is_recheck:  # replay must allow that even its prompt's slots hold all that the response read
            inherited, sources = len(self._carried[request]), sources | author.sources
            author = author._replace(sources=sources)
        tags["position"], tags["author"] = np.arange(run.start, run.end), self._number(author)
        carried = self._carried[request][: self._inherited.setdefault(run.holder, inherited)]
        for position in range(max(run.start, prompt), run.end):  # the output also holds what earlier attempts read
            certain = author.certain.union(*carried[: position - prompt + 1][-1:])
            in_output = author._replace(sources=sources, certain=certain)
            tags["author"][position - run.start] = self._number(in_output)
        return tags

    def read(self, run: Run, tags: NDArray[np.void], positions: range, *, decoding: bool) -> bool:
        """The run read slots with these tags, as those positions. Returns whether its attempt's `Author` changed."""
        request, before = run.holder.request, self._attempts[run.holder]
        self._hits.setdefault(run.holder, (run.start, {}))
        output_in_prompt = decoding and run.start < len(self._prompts[request])
        sources, certain, blank = set(before.sources), set(before.certain), before.blank or output_in_prompt

        numbers, misplaced = tags["author"], tags["position"] != np.array(positions)
        edges = [0, *((numbers[1:] != numbers[:-1]).nonzero()[0] + 1).tolist(), len(tags)]
        for start, end in itertools.pairwise(edges if len(tags) else ()):
            author, in_place = self._authors[numbers[start]], not misplaced[start:end].any()
            if author.holder != before.holder:
                sources |= author.sources
                certain |= author.certain
            blank |= author.blank or (author.request == request and not in_place)
            shared = in_place and self._came_from_cache(run, author.request, positions.start + end)
            if author.request and not shared:
                sources.add(author.request)
                certain.add(author.request)
        sources.discard(request)

        self._attempts[run.holder] = Author(run.holder, frozenset(sources), blank, frozenset(certain - {request}))
        if not run.holder.is_recheck:  # nothing that a recheck reads reaches the response
            self._sources[request] |= sources
            self._blank |= {request} if blank else set()
            self._reach[request, run.holder.attempt] = run.end
        return self._attempts[run.holder] != before

    def left_out(self, run: Run) -> None:
        """The run did not read all that a rule demands."""
        self._attempts[run.holder] = self._attempts[run.holder]._replace(blank=True)
        self._blank |= set() if run.holder.is_recheck else {run.holder.request}

    def as_if_rewritten(self, run: Run, number: int) -> int:
        """The author of a slot that holds a rejected draft, once the run has read something new.

        The log does not say when such a slot was last written. So replay must allow that it holds all that its attempt
        has read since, and that counts here as possible, but not as certain.
        """
        author, holder = self._authors[number], run.holder
        if author.holder != holder:
            return number
        return self._number(author._replace(sources=author.sources | self._attempts[holder].sources))

    def _came_from_cache(self, run: Run, author: int, end: int) -> bool:
        """Whether the attempt got `author`'s slots up to `end` through a legitimate hit in the prefix cache.

        An attempt's first step starts where its cache hit ends. A hit needs the same tenant, salt and prefix.
        """
        first_start, rights = self._hits[run.holder]
        reader = run.holder.request
        if run.start == first_start >= end and self._namespaces.get(author) == self._namespaces[reader]:
            rights[author] = max(
                rights.get(author, 0), end * (self._prompts[author][:end] == self._prompts[reader][:end])
            )
        return end <= rights.get(author, 0)

    def _number(self, author: Author) -> int:
        if author not in self._numbers:
            self._numbers[author] = len(self._authors)
            self._authors.append(author)
        return self._numbers[author]


class _ShadowMemory:
    """Wraps a pool's memory. A transfer's payload includes the tags, so they go wherever the KV goes."""

    def __init__(self, real: Memory, group: CacheGroup) -> None:
        self._real = real
        self.group = group
        self.pages = real.pages
        self.tags = np.zeros((real.pages, group.slots), _TAG)

    def gather(self, page: int, slots: int) -> bytes:
        return self.tags[page, :slots].tobytes() + bytes(self._real.gather(page, slots))

    def scatter(self, page: int, slots: int, payload: Payload) -> None:
        payload = bytes(payload)
        self.tags[page, :slots] = np.frombuffer(payload, _TAG, slots)
        self._real.scatter(page, slots, payload[slots * _TAG.itemsize :])

    def zero(self, page: int) -> None:
        self._real.zero(page)
        if not self.group.is_state or self._real.is_zero(page):
            self.tags[page] = 0

    def is_zero(self, page: int) -> bool:
        return self._real.is_zero(page)

    def finish(self) -> None:
        self._real.finish()


class _Written(NamedTuple):
    """Tags that a run has put into one pool."""

    tags: NDArray[np.void]  # of the whole pool
    slots: NDArray[np.int64]
    own: NDArray[np.void]


class _ShadowRunner:
    def __init__(
        self,
        real: Runner,
        memories: Sequence[_ShadowMemory],
        adapters: _ShadowMemory | None,
        truth: Truth,
        *,
        decoding: bool,
    ) -> None:
        self._adapters = adapters
        self._real = real
        self.on_launch: Callable[[], None] = lambda: None
        self._decoding = decoding
        self._memories = memories
        self._truth = truth

    def run(self, runs: Sequence[Run]) -> Mapping[Holder, RunResult]:
        """In each cache group, all the runs write their KV before any reads, as in the kernels. States change last."""
        written = defaultdict[Holder, list[_Written]](list)
        changed = {run.holder for run in runs if self._use_adapter(run)}
        for index, memory in enumerate(self._memories):
            tags, places = memory.tags.reshape(-1), [_places(run, index, memory.group) for run in runs]
            for run, (slots, _) in zip(runs, places, strict=True):
                own = self._truth.tags_for(run)
                if not memory.group.is_state:
                    tags[slots[-len(own) :]] = own
                    written[run.holder].append(_Written(tags, slots[-len(own) :], own))
            for run, (slots, positions) in zip(runs, places, strict=True):
                if is_short := positions.start > memory.group.first_read(run.start):
                    self._truth.left_out(run)
                if positions.start < 0 and not tags[slots]["author"].any():  # a sequence starts from a state of zeros
                    slots, positions = slots[:0], range(0)
                if (
                    self._truth.read(run, tags[slots], positions, decoding=self._decoding)
                    or is_short
                    or run.holder in changed
                ):
                    written[run.holder] = [self._tagged_again(run, one) for one in written[run.holder]]
        results = self._real.run(runs)
        for run in runs:
            own = self._truth.tags_for(run)
            kept = len(own) - run.tentative + run.drafts_kept(results)
            for tags, slots, _ in written[run.holder]:
                is_own = tags["author"][slots[kept:]] == own["author"][kept:]
                tags["position"][slots[kept:][is_own]] = _REJECTED
            for memory, table in zip(self._memories, run.tables, strict=True):
                if memory.group.is_state:
                    memory.tags[table[0].page] = own[kept - 1]
        return results

    def _use_adapter(self, run: Run) -> bool:
        pages = [ref.page for ref in run.adapter_pages]
        return self._adapters is not None and self._truth.used(run, self._adapters.tags[pages, 0])

    def _tagged_again(self, run: Run, written: _Written) -> _Written:
        """What the run has just read is in all that it writes in this step."""
        tags, slots, own = written
        intact, now = tags[slots] == own, self._truth.tags_for(run)
        tags[slots[intact]] = now[intact]
        for slot in (tags["position"] == _REJECTED).nonzero()[0]:
            tags["author"][slot] = self._truth.as_if_rewritten(run, tags["author"][slot])
        return _Written(tags, slots, now)


def _places(run: Run, index: int, group: CacheGroup) -> tuple[NDArray[np.int64], range]:
    """The slots of the group's pool that the run reads, and the positions that it takes them for."""
    table, size = run.tables[index], group.slots
    slots = (np.array([ref.page * size for ref in table.pages])[:, None] + np.arange(size)).reshape(-1)
    if group.is_state:
        return slots, range(run.start - 1, run.start)
    base = table.first * size
    first = max(base, run.start + 1 - group.window if group.window else 0)
    return slots[first - base : run.end - base], range(first, run.end)


def shadowed(runtime: ModelRuntime, truth: Truth) -> ModelRuntime:
    def wrap(role: str, executor: Executor) -> Executor:
        memories = list(map(_ShadowMemory, executor.memories, runtime.groups))
        adapters = _ShadowMemory(executor.adapter_memory, adapter_group(0)) if executor.adapter_memory else None
        runner = _ShadowRunner(executor.runner, memories, adapters, truth, decoding=role == "decode")
        return Executor(memories, runner, executor.rank_group, adapter_memory=adapters)

    groups = tuple(dataclasses.replace(group, slot_bytes=group.slot_bytes + _TAG.itemsize) for group in runtime.groups)
    executors = {role: wrap(role, executor) for role, executor in runtime.executors.items()}
    return dataclasses.replace(
        runtime, groups=groups, executors=executors, adapters=runtime.adapters and _tagging(runtime.adapters, truth)
    )


def _tagging(real: AdapterFormat, truth: Truth) -> AdapterFormat:
    def pack(stored: bytes, adapter: Adapter) -> list[bytes]:
        source = truth.adapter_source(adapter.tenant, adapter.digest)
        return [np.array((source, part), _TAG).tobytes() + page for part, page in enumerate(real.pack(stored, adapter))]

    return AdapterFormat(real.page_bytes + _TAG.itemsize, pack)
