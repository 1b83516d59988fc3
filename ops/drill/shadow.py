"""The ground truth against which forensics is checked: which requests really read which others' data.

Every KV slot gets a tag that says who wrote it. Wrappers around a pool's memory and its model runner write, copy and
zero the tags together with the KV. This module shares no code with the recorder or replay, and never reads the log.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tenure.engine.api import Holder
from tenure.engine.assembly import ModelRuntime
from tenure.engine.execution.executor import Executor, Memory, Runner
from tenure.engine.execution.step import Run, RunResult
from tenure.engine.kv.transfer import Payload

_TAG = np.dtype([("author", "<i4"), ("position", "<i4")])  # all zero in a slot that nobody wrote


class Author(NamedTuple):
    """The attempt that wrote a slot, and what it had read at that time."""

    request: int
    attempt: int
    sources: frozenset[int]  # the other requests whose data it had read by then
    blank: bool  # it had read a slot that nobody wrote, or one out of place
    # The sources whose data surely reached it. The others were read only by an earlier attempt, and not for any token
    # that was carried over to this one.
    certain: frozenset[int] = frozenset()


class Truth:
    def __init__(self) -> None:
        self.tenants: dict[int, str] = {}
        self._prompts: dict[int, Sequence[int]] = {}
        self._namespaces: dict[int, tuple[str, str | None]] = {}
        self._sources = defaultdict[int, set[int]](set)
        self._blank: set[int] = set()
        self._reach: dict[tuple[int, int], int] = {}  # for each (request, attempt), how many positions it last read
        self._attempts: dict[Holder, Author] = {}
        self._hits: dict[Holder, tuple[int, dict[int, int]]] = {}
        self._authors = [Author(0, 0, frozenset(), True)]
        self._numbers: dict[Author, int] = {}
        self._inherited: dict[Holder, int] = {}  # how many tokens of output each attempt began with
        self._carried = defaultdict[int, list[frozenset[int]]](
            list
        )  # the sources behind each token of a request's output

    def expect(self, request: int, tenant: str, prompt: Sequence[int], cache_salt: str | None = "") -> None:
        self.tenants[request], self._prompts[request] = tenant, prompt
        self._namespaces[request] = tenant, cache_salt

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
        author = self._attempts.setdefault(run.holder, Author(request, run.holder.attempt, frozenset(), False))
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

    def read(self, run: Run, tags: NDArray[np.void], *, decoding: bool) -> bool:
        """Records that the run attended over slots with these tags. Returns whether its attempt's `Author` changed."""
        request, before = run.holder.request, self._attempts[run.holder]
        self._hits.setdefault(run.holder, (run.start, {}))
        output_in_prompt = decoding and run.start < len(self._prompts[request])
        sources, certain, blank = set(before.sources), set(before.certain), before.blank or output_in_prompt

        numbers, misplaced = tags["author"], tags["position"] != np.arange(run.end)
        edges = [0, *((numbers[1:] != numbers[:-1]).nonzero()[0] + 1).tolist(), run.end]
        for start, end in itertools.pairwise(edges):
            author, in_place = self._authors[numbers[start]], not misplaced[start:end].any()
            if author[:2] != before[:2]:
                sources |= author.sources
                certain |= author.certain
            blank |= author.blank or (author.request == request and not in_place)
            shared = in_place and self._came_from_cache(run, author.request, end)
            if author.request and not shared:
                sources.add(author.request)
                certain.add(author.request)
        sources.discard(request)

        self._attempts[run.holder] = Author(
            request, run.holder.attempt, frozenset(sources), blank, frozenset(certain - {request})
        )
        if not run.holder.is_recheck:  # nothing that a recheck reads reaches the response
            self._sources[request] |= sources
            self._blank |= {request} if blank else set()
        self._reach[request, run.holder.attempt] = run.end
        return self._attempts[run.holder] != before

    def as_if_rewritten(self, run: Run, number: int) -> int:
        """The author of a slot that holds a rejected draft, once the run has read something new.

        The log does not say when such a slot was last written. So replay must allow that it holds all that its attempt
        has read since, and that counts here as possible, but not as certain.
        """
        author, holder = self._authors[number], run.holder
        if author[:2] != (holder.request, holder.attempt):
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

    def __init__(self, real: Memory) -> None:
        self._real = real
        self.pages, self.page_size = real.pages, real.page_size
        self.tags = np.zeros((real.pages, real.page_size), _TAG)

    def gather(self, page: int, slots: int) -> bytes:
        return self.tags[page, :slots].tobytes() + bytes(self._real.gather(page, slots))

    def scatter(self, page: int, slots: int, payload: Payload) -> None:
        payload = bytes(payload)
        self.tags[page, :slots] = np.frombuffer(payload, _TAG, slots)
        self._real.scatter(page, slots, payload[slots * _TAG.itemsize :])

    def zero(self, page: int) -> None:
        self.tags[page] = 0
        self._real.zero(page)

    def finish(self) -> None:
        self._real.finish()


class _ShadowRunner:
    def __init__(self, real: Runner, memory: _ShadowMemory, truth: Truth, *, decoding: bool) -> None:
        self._real = real
        self.on_launch: Callable[[], None] = lambda: None
        self._decoding = decoding
        self._memory = memory
        self._truth = truth

    def run(self, runs: Sequence[Run]) -> Mapping[Holder, RunResult]:
        """Writes the tags of all the runs before it reads any, which is the order that the kernels use for KV."""
        tags, size, written = self._memory.tags.reshape(-1), self._memory.page_size, []
        for run in runs:
            slots = (np.array([ref.page * size for ref in run.table])[:, None] + np.arange(size)).reshape(-1)[: run.end]
            tags[slots[run.start :]] = own = self._truth.tags_for(run)
            written.append((slots, own))
        for run, (slots, own) in zip(runs, written, strict=True):
            if self._truth.read(run, tags[slots], decoding=self._decoding):
                new = slots[run.start :]
                intact = tags[new] == own
                tags[new[intact]] = self._truth.tags_for(run)[intact]
                for slot in (tags["position"] == -1).nonzero()[0]:
                    tags["author"][slot] = self._truth.as_if_rewritten(run, tags["author"][slot])
        results = self._real.run(runs)
        for run, (slots, _) in zip(runs, written, strict=True):
            if run.tentative and isinstance(samples := results[run.holder], list):
                rejected = slots[run.start + len(samples) :]
                own = tags["author"][rejected] == self._truth.tags_for(run)["author"][len(samples) :]
                tags["position"][rejected[own]] = -1  # a rejected draft is in place nowhere
        return results


def shadowed(runtime: ModelRuntime, truth: Truth) -> ModelRuntime:
    def wrap(pool: str, executor: Executor) -> Executor:
        memory = _ShadowMemory(executor.memory)
        return Executor(
            memory, _ShadowRunner(executor.runner, memory, truth, decoding=pool == "decode"), executor.group
        )

    token_bytes = runtime.token_bytes + _TAG.itemsize
    executors = {pool: wrap(pool, executor) for pool, executor in runtime.executors.items()}
    return dataclasses.replace(runtime, token_bytes=token_bytes, executors=executors)
