"""A world's adapters: who has which under what name, how workers read them, and the faults of their pages."""

import itertools
import random

from tenure.engine.execution.adapter_reader import read_adapter
from tests.support.stepping import Shelf

FAULTS = (
    "adapter replaced",
    "adapter removed",
    "adapter damaged",
    "name found in another tenant",
    "adapter's place refilled",
    "adapters of two rows swapped",
)
NAMES = "support", "sales"


class Adapters:
    def __init__(self, world, tenants):
        """A third of the worlds have none. In the others, more are wanted than fit."""
        self.world, self.chance, self.shelf = world, random.Random(f"adapters {world.seed}"), Shelf()
        self.pool_pages = self.chance.randint(2, 5) if world.seed % 3 else 0
        self._tenants, self._versions = tenants, itertools.count()
        self._spoilt = set()
        self._named = {(owner, name): self._new(owner) for owner in (*tenants, None) for name in NAMES}

    def choose(self, tenant):
        """The adapter of a new request, if it has any."""
        if not self.pool_pages or self.chance.random() < 0.4:
            return None
        if self.chance.random() < self.world.fault_rate:
            self._replace()
        owner = self.chance.choice([tenant, tenant, tenant, None])
        if self.chance.random() < self.world.fault_rate:
            self.world.counts["name found in another tenant"] += 1
            owner = self.chance.choice([other for other in self._tenants if other != tenant])
        return self._named[owner, self.chance.choice(NAMES)]

    def is_spoilt(self, adapter):
        return adapter in self._spoilt

    def read(self, pack, adapter, generation):
        def source(adapter):
            if self.chance.random() < self.world.fault_rate:
                self.world.counts["adapter damaged"] += 1
                self._spoilt.add(adapter)
                return b"damaged"
            return self.shelf[adapter]

        return read_adapter(source, pack, adapter, generation)

    def meddle(self, worker):
        """A scheduler's own bug, with the adapters of the sequences that the worker holds."""
        pages = worker.resources.adapter_pages
        if not (holders := list(worker._adapters._used_by)):
            return
        one, other = self.chance.choice(holders), self.chance.choice(holders)
        if pages[one] != pages[other]:
            fault, victims = "adapters of two rows swapped", [one, other]
            pages[one], pages[other] = pages[other], pages[one]
        elif not worker._adapters._used_by[one].unwritten:
            fault, victims = "adapter's place refilled", [one]
            forget_its_use(worker, one)
        else:
            return
        self.world.counts[fault] += 1
        for holder in victims:
            self.world.clients[holder.request].meddled_with = True

    def _new(self, owner):
        """Some have the same bytes as another tenant's."""
        stored = b"common" if self.chance.random() < 0.3 else b"version %d" % next(self._versions)
        return self.shelf.add(owner, stored, rank=16 if stored == b"common" else self.chance.choice([8, 16, 32]))

    def _replace(self):
        owner, _ = name = self.chance.choice(list(self._named))
        old, self._named[name] = self._named[name], self._new(owner)
        self.world.counts["adapter replaced"] += 1
        if old not in self._named.values() and self.chance.random() < 0.5:
            self.world.counts["adapter removed"] += 1
            self._spoilt.add(old)
            del self.shelf[old]
        for process in self.world.processes.values():
            for dispatcher in process.dispatchers.values():
                dispatcher.forget_adapters([old])


def forget_its_use(worker, holder):
    """The sequence's steps are still planned with its adapter's pages, but those may be evicted and filled again."""
    pages, cache = worker.resources.adapter_pages[holder], worker._adapters
    cache._used_by[holder].is_leaving = True
    cache.release(holder)
    worker.resources.adapter_pages[holder] = pages
