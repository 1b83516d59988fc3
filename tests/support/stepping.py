"""The engine's core, stepped by hand."""

import hashlib
import itertools
from collections import defaultdict, deque
from functools import partial

from tenure.engine.api import Adapter, Failure, Output, Progress, Sampling, State, Submission
from tenure.engine.assembly import Guards, Limits, build_in_process
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import Kind, PageFact
from tenure.engine.execution.adapter_reader import read_adapter
from tenure.engine.kv.transfer import Frame
from tenure.engine.protocol.messages import Purge


class ListJournal(list):
    full = False

    @property
    def last_seq(self):
        return len(self)

    def append(self, fact):
        super().append(fact)
        return len(self)

    def pages(self, kind, worker=None):
        facts = [f for f in self if isinstance(f, PageFact) and f.kind == kind and worker in (None, f.worker)]
        return [(f.worker, f.page + i, f.generation) for f in facts for i in range(f.page_count)]


class Shelf(dict):
    """The stored bytes of some adapters of the weightless model. Its `__getitem__` is an `AdapterSource`."""

    def add(self, tenant, stored, rank=16):
        self[adapter := Adapter(tenant, tenant, hashlib.sha256(stored).hexdigest(), rank)] = stored
        return adapter


class SteppedStore:
    """A tier's store that works when it is told to. It checks nothing, so only G3 keeps a bad file from the pool."""

    def __init__(self):
        self.files, self.erased = {}, []
        self.jobs, self.reads = deque(), deque()
        self.meddle = lambda stored: stored  # what a read gives
        self.can_write = self.can_erase = True
        self.capacity = float("inf")

    def write(self, frames, done):
        self.jobs.append(lambda: done(list(map(self._write, frames))))

    def read(self, places, done):
        self.reads.append(lambda: done([(one := self.files.get(place)) and self.meddle(one) for place in places]))

    def erase(self, places, done):
        self.jobs.append(lambda: done(list(map(self._erase, places))))

    def work(self):
        """Returns whether it had anything to do."""
        had_jobs = bool(self.jobs or self.reads)
        while queue := self.reads or self.jobs:
            queue.popleft()()
        return had_jobs

    def _write(self, stored):
        if self.can_write:
            self.files[stored.place] = stored
        return self.can_write

    def _erase(self, place):
        if self.can_erase and place in self.files:
            self.erased.append(self.files.pop(place))
        return place not in self.files


class Stepper:
    def __init__(self, runtime, window=None, guards=None, tiers=(), **limits):
        self.journal, self.events = ListJournal(), defaultdict(list)
        self.network = lambda frame: [frame]  # what becomes of each frame on its way
        self.runtime, self.stores = runtime, [tier.store for tier in tiers]
        self._ids = itertools.count(1)
        guards = guards or Guards()
        self.window = self.runtime.window(window, guards)
        self.dispatcher, self.workers = build_in_process(
            runtime,
            self.window,
            Limits(**limits),
            guards,
            self.journal,
            Digests(b"key"),
            self._ids.__next__,
            tiers=tiers,
        )
        if "decode" in self.workers:
            self.workers["decode"].post = self._to_decode
        self.inboxes = {name: worker.inbox for name, worker in self.workers.items()}
        self.pools = {name: worker.resources.pools[0] for name, worker in self.workers.items()}  # of the first group
        self.shelf, self.reads = Shelf(), []  # each read of an adapter that has begun, with what ends it
        self.finishes_reads = True
        for worker in self.workers.values():
            worker.read_adapter = partial(self._read, worker)

    def submit(self, prompt, max_tokens=4, tenant="acme", salt=None, sampling=None, adapter=None):
        key = next(self._ids)
        submission = Submission(key, tenant, tuple(prompt), max_tokens, sampling or Sampling(), salt, adapter=adapter)
        self.dispatcher.submit([submission], self.events[key].append)
        return key

    def step(self, name):
        """Returns whether the worker had anything to do."""
        had_mail = bool(self.inboxes[name])
        if step := self.workers[name].plan():
            self.workers[name].apply(step, self.runtime.executors[name].execute(step))
        return had_mail or bool(step)

    def run(self):
        for _ in range(100_000):
            stepped = [*map(self.step, reversed(self.workers)), *self.inboxes.values()]
            if not any([*stepped, *(store.work() for store in self.stores)]):
                return
        raise AssertionError("the engine never came to rest")

    def wait(self, seconds):
        for _ in range(seconds):
            for worker in self.workers.values():
                worker.tick()
            self.run()

    def empty_cache(self):
        for inbox in self.inboxes.values():
            inbox.append(Purge())
        self.run()

    def tokens(self, key):
        return [event.sample.token for event in self.events[key] if isinstance(event, Output)]

    def cached(self, key):
        progress = [event for event in self.events[key] if isinstance(event, Progress)]
        return sum(event.cached_tokens for event in progress if event.state is State.PREFILLING)

    def failure(self, key):
        return next((event for event in self.events[key] if isinstance(event, Failure)), None)

    def assert_spotless(self):
        for name, worker in self.workers.items():
            assert worker.resources.pools.are_empty
            assert not any(store.files for store in self.stores)
            executor = self.runtime.executors[name]
            memories = filter(None, [*executor.memories, executor.adapter_memory])
            assert not any(memory.kv[: memory.pages].any() for memory in memories)
        released = self.journal.pages(Kind.RELEASE) + self.journal.pages(Kind.RELEASE_SOME)
        allocated = sorted(self.journal.pages(Kind.ALLOCATE))
        assert allocated == sorted(released) == sorted(self.journal.pages(Kind.SCRUB))

    def _read(self, worker, adapter, generation):
        read = partial(read_adapter, self.shelf.__getitem__, self.runtime.adapters.pack, adapter, generation)
        self.reads.append((adapter, lambda: worker.post(read())))
        if self.finishes_reads:
            worker.post(read())

    def _to_decode(self, message):
        self.inboxes["decode"].extend(self.network(message) if isinstance(message, Frame) else [message])
