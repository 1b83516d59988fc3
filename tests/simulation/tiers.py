"""Offload tiers whose stores take their time, and whose disk can go wrong."""

import random
from dataclasses import replace

from tenure.engine.offload.tier import Tier
from tests.simulation.network import SECOND
from tests.support.stepping import SteppedStore


def cut(stored):
    """Keeps the first slot. The simulator's payload has eight bytes of tag for each slot, and then four of KV."""
    frame = stored.frame
    payload = frame.payload[:8] + frame.payload[8 * frame.slots :][:4]
    return stored._replace(frame=replace(frame, slots=1, payload=payload))


class SimulatedTiers:
    """One process's."""

    def __init__(self, world, chain):
        self.world, self.chance, self._hung_until = world, random.Random(f"tiers {world.seed} {chain}"), 0
        page_bytes = 12 * world.page_size
        self.each = [Tier(name, self.chance.randint(2, 40) * page_bytes, SteppedStore()) for name in world.tier_names]
        for tier in self.each:
            if tier.name == "disk":
                tier.store.meddle = lambda stored, store=tier.store: self._meddle(store, stored)

    def turn(self):
        world, chance = self.world, self.chance
        for tier in self.each:
            store = tier.store
            if tier.name == "disk":
                if world.now < self._hung_until:
                    continue
                if store.reads and chance.random() < 0.05:
                    world.counts["disk hung"] += 1
                    self._hung_until = world.now + chance.randint(1, 6 * SECOND)
                    continue
                store.can_write, store.can_erase = (chance.random() >= world.fault_rate for _ in range(2))
            for queue in (store.reads, store.jobs):
                while queue and chance.random() < 0.6:
                    queue.popleft()()

    def _meddle(self, store, stored):
        """Replay can say whose data a file had only while the log has that page, so `visible_only` has no old ones."""
        world, chance, frame = self.world, self.chance, stored.frame
        if chance.random() >= 0.15:
            return stored
        options = {"file missing": None} | ({"file cut": cut(stored)} if frame.slots > 1 else {})
        if not world.visible_only:
            options["file corrupted"] = stored._replace(frame=replace(frame, payload=frame.payload[::-1]))
            for fault, files in (("file swapped", store.files.values()), ("file replayed", store.erased[-20:])):
                if others := [one for one in files if one.place.pool == stored.place.pool and one is not stored]:
                    options[fault] = chance.choice(others)
        fault, found = chance.choice(list(options.items()))
        world.counts[fault] += 1
        return found
