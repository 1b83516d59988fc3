"""A simulated process: a gateway, a worker, or a whole server. It stands in for the event loop and the log's writer."""

import heapq
import itertools
import random
from collections import deque
from contextlib import contextmanager
from functools import partial

from tenure.engine.api import Output
from tenure.engine.assembly import WorkerFactory, build_dispatcher, build_in_process
from tenure.engine.audit.log import control
from tenure.engine.audit.log.store import write_link
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import Record
from tenure.engine.audit.replay.recovery import fence_dead_chains
from tenure.engine.guards.admission import Assignment
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.kv.transfer import Frame, Halted, PageFrame
from tenure.engine.protocol.channel import LocalChannel
from tenure.engine.protocol.messages import Address
from tenure.engine.protocol.outbox import Outbox
from tenure.engine.ranks.group import GroupFailed
from tenure.engine.scheduling.rechecks import OTHER_PROCESSOR_SECONDS
from tenure.engine.scheduling.routing import Peer, Processor
from tenure.ops.drill.shadow import shadowed
from tests.simulation import faults
from tests.simulation.network import SECOND
from tests.simulation.ranks import Ranks
from tests.simulation.tiers import SimulatedTiers
from tests.support.databases import open_chain
from tests.support.rig import VOCABULARY

PATIENCE_SECONDS = 6
LOG_CAPACITY = 300
PROCESSORS = Processor("Xeon", "avx2"), Processor("Graviton", "neon")


class Process:
    lag_seconds = 0

    def __init__(self, world, name):
        """`name` begins with server, gateway, prefill or decode. A process of that name that died is fenced off.

        If the world has several models, a worker's name ends with a slash and its model's.
        """
        self.world, self.name, self.kind = world, name, name.partition("-")[0]
        change = control.Change(world.connection, "server")
        fence_dead_chains(change, name)
        self.head, self.buffer = open_chain(change, instance=name), []
        self.processor = random.Random(f"{world.seed} {self.head.chain}").choice(PROCESSORS)
        self.mint_id = itertools.count(self.head.chain << 36).__next__
        self.alive, self.ends, self.arrivals = True, [], deque()
        self.log_stalled_until = self.paused_until = self.next_tick = 0
        self.outbox, self.dispatchers, self.workers = Outbox(self), {}, []
        self.model, self.confused_until = name.partition("/")[2] or None, 0

        self.tiers = SimulatedTiers(world, self.head.chain)
        self.real, self.ranks, self.ends_at = world.new_runtime(), None, None
        if self.kind != "gateway" and world.task == "generate" and world.chance.random() < 0.3:
            self.ranks = Ranks(world, world.chance.choice([2, 2, 4]))
            self.real = self.ranks.split(self.real)
        runtime, limits, guards = shadowed(self.real, world.truth), world.limits, world.guards
        if self.kind == "server":
            for index, model in enumerate(world.models):
                real = world.new_runtime() if index else self.real
                runtime, parts = (
                    shadowed(real, world.truth) if index else runtime,
                    (self, Digests(b"key"), self.mint_id),
                )
                self.dispatchers[model], cores = build_in_process(
                    runtime, world.window, limits, guards, *parts, model, index, self.tiers.each
                )
                self.workers += [SimulatedWorker(self, core, real, runtime) for core in cores.values()]
            self._connect_the_models()
        elif self.kind == "gateway":
            sizes = {"window": world.window, "vocabulary": VOCABULARY, "page_size": world.page_size}
            parts = {
                "max_requests": limits.max_requests,
                "guards": guards,
                "outbox": self.outbox,
                "mint_id": self.mint_id,
            }
            self.dispatchers = {
                model: build_dispatcher(**sizes, **parts, model=model, task=world.task) for model in world.models
            }
            for dispatcher in self.dispatchers.values():
                dispatcher.rechecks._send = partial(self._check_placement, dispatcher, dispatcher.rechecks._send)
        else:
            factory = WorkerFactory(
                runtime,
                limits,
                guards,
                self.outbox,
                Digests(b"key"),
                self._connect,
                self.mint_id,
                self.model,
                self.tiers.each,
            )
            self.workers = [SimulatedWorker(self, factory.build(self.kind, name, self.head.chain), self.real, runtime)]
        for dispatcher in self.dispatchers.values():
            dispatcher.set_policies(world.policies)

    @property
    def last_seq(self):
        return self.head.seq + len(self.buffer)

    @property
    def full(self):
        return len(self.buffer) >= LOG_CAPACITY

    @property
    def is_idle(self):
        pools = [worker.core.resources.pools for worker in self.workers]
        if any(len(dispatcher.rechecks) for dispatcher in self.dispatchers.values()):
            return False
        if not all(cache.is_empty for worker in self.workers for cache in worker.core.resources.tiers):
            return False
        return not self.buffer and self.ends_at is None and all(own.are_empty for own in pools)

    def append(self, fact):
        self.buffer.append(Record(self.last_seq + 1, self.world.now, fact))
        return self.last_seq

    def kill(self):
        self.alive = False
        for end in self.ends:
            self.world.network.hang_up(end)

    def lose_group(self):
        """Its workers are silent for as long as the group took to notice the fault, and then the process ends."""
        self.ends_at = self.world.now + self.ranks.hung_seconds * SECOND
        if self.ranks.hung_seconds and self.kind != "decode":
            self.world.counts["prefill worker silent"] += 1

    def turn(self):
        now, chance = self.world.now, self.world.chance
        if self.ends_at is not None and now >= self.ends_at:
            self.world.kill(self)
            return
        if now < self.paused_until:
            return
        while self.arrivals:
            self.arrivals.popleft()()
        if now >= self.next_tick:
            self.next_tick = now + SECOND
            self._tick()
        self.tiers.turn()
        for worker in self.workers:
            worker.turn()
        if self.buffer and now >= self.log_stalled_until and chance.random() < self.world.commit_rate:
            self.head, self.buffer = write_link(self.world.connection, self.head, self.buffer), []
        self.outbox.flush()

    def _tick(self):
        self.ends = [end for end in self.ends if not end.channel.closed]
        for end in list(self.ends):
            end.channel.tick()
        for worker in self.workers:
            worker.core.tick()
        for model, dispatcher in self.dispatchers.items():
            if self.kind == "gateway":
                self._follow_the_roster(dispatcher)
            numbered = {worker.core.resources.number: worker for worker in self.workers}
            for number, peer in dispatcher.router.peers.items():
                owner = self.world.boots[number].workers[0] if self.kind == "gateway" else numbered[number]
                peer.refused = owner.model != model and self.world.now >= self.confused_until
            dispatcher.tick()

    def _connect_the_models(self):
        """Each dispatcher can reach the other model's workers too, and uses them while the process is confused."""
        for model, dispatcher in self.dispatchers.items():
            for worker in self.workers:
                if worker.model != model:
                    number = worker.core.resources.number
                    peer = dispatcher.router.peers[number] = Peer(Address(number), worker.role, refused=True)
                    dispatcher.attach(peer, LocalChannel(worker.core.accept))

    def _follow_the_roster(self, dispatcher):
        router, workers = dispatcher.router, [p for p in self.world.processes.values() if p.workers]
        earlier = router.peers
        router.peers = {
            p.head.chain: earlier.get(p.head.chain) or Peer(Address(p.head.chain), p.kind, processor=p.processor)
            for p in workers
        }
        for chain, peer in {**earlier, **router.peers}.items():
            if chain not in router.peers:
                peer.channel.close()
            elif not peer.channel or peer.channel.closed:
                dispatcher.attach(peer, self._connect(peer.address))

    def _check_placement(self, dispatcher, send, peer, message):
        """A recheck takes a kind of processor that computed its sequence only for want of another, or after a wait."""
        world, queue = self.world, dispatcher.rechecks
        if isinstance(message, Assignment):
            client = world.clients[message.request.request]
            at_hand = {world.boots[one.address.worker].processor for one in dispatcher.router.open_to(None, "prefill")}
            if world.boots[peer.address.worker].processor not in client.processors:
                world.counts["recheck on another processor"] += 1
            elif at_hand - client.processors and not client.was_retried:  # a retry may have left a worker unused
                assert queue._now - queue._running[peer].since >= OTHER_PROCESSOR_SECONDS, client
        send(peer, message)

    def _connect(self, address):
        return self.world.network.connect(self, self.world.boots[address.worker])


class SimulatedWorker:
    """Runs a worker's steps, and lets faults at its frames and its page tables."""

    def __init__(self, process, core, real, runtime):
        self.process, self.world, self.core = process, process.world, core
        self.model, self.memories = core.resources.admission.model, real.executors[core.resources.role].memories
        self.adapter_memory = real.executors[core.resources.role].adapter_memory
        self._reads, self._adapter_format = [], runtime.adapters  # each read of an adapter, and when it ends
        core.read_adapter = self._begin_read
        self.role, self.step, self.hung_until = core.resources.role, None, 0
        self._executor = runtime.executors[self.role]
        self._plans_ahead = self.world.chance.random() < 0.5
        self._following = self._previous = None  # the step after `step`, and the result of the one before it
        if self.role == "decode":
            self._frames, self._clear_at, self._order = [], 0, itertools.count()
            self._post, core.post = core.post, self._intercept
        else:
            self._loader = loader = core.scheduler._offloader.loader
            self._cancel_load, loader.cancel = loader.cancel, self._end_load
            self._send_run, loader._send_run = loader._send_run, self._note_misloads
            # A store keeps each generation apart, so without G5 it would leak nothing, and replay could only doubt it.
            for cache in core.resources.tiers:
                cache._scrubber = Scrubber(cache._all)
        self._is_woken, core.on_post = False, lambda: setattr(self, "_is_woken", True)
        self._report, core.scheduler._report = core.report, self._note_output

    def turn(self):
        """A step takes time, so aborts and frames arrive while it runs."""
        world, core = self.world, self.core
        while self.role == "decode" and self._frames and self._frames[0][0] <= world.now:
            self._post(heapq.heappop(self._frames)[2])
        for _, *wanted in [read for read in self._reads if read[0] <= world.now]:
            core.post(world.adapters.read(self._adapter_format.pack, *wanted))
        self._reads = [read for read in self._reads if read[0] > world.now]
        if (
            not (self.step or core.inbox or self._is_woken)
            or self.process.full
            or self.process.ends_at is not None
            or world.now < self.hung_until
            or world.chance.random() < 0.2
        ):
            return
        if self.step and self._plans_ahead and self._following is None:
            self._following = core.plan_ahead(self.step)
            world.counts["step planned ahead"] += bool(self._following)
            if world.chance.random() < 0.5:
                return
        if self.step and not self._finish_step():
            return
        if self.role == "decode" and world.chance.random() < world.fault_rate:
            self._corrupt_a_table()
        if self.role == "decode" and world.chance.random() < 3 * world.fault_rate:
            self._flip_a_bit()
        if self.adapter_memory and world.adapters.chance.random() < world.fault_rate:
            world.adapters.meddle(core)
        if self.role == "prefill":
            self._abort_a_load()
        self._is_woken = False
        self.step, self._following = self._following or core.plan(), None
        if self.role == "decode":
            self._check_quotas()

    def _begin_read(self, adapter, generation):
        chance = self.world.adapters.chance
        delay = 2 * PATIENCE_SECONDS * SECOND if chance.random() < self.world.fault_rate / 4 else chance.randint(0, 6)
        self._reads.append((self.world.now + delay, adapter, generation))

    def _finish_step(self):
        """Returns False if the group failed. The step is then never applied, so the log knows nothing of it."""
        for work in (*self.step.runs, *self.step.arrivals):
            assert self.world.clients[work.holder.request].model == self.model, "KV crossed between models"
            if not work.holder.is_recheck:
                self.world.clients[work.holder.request].processors.add(self.process.processor)
        try:
            with self._faulty_scrubs():
                result = self._executor.execute(self.step, self._previous)
        except GroupFailed:
            for run in self.step.runs:
                self.world.clients[run.holder.request].lost_steps = True
            self.process.lose_group()
            return False
        for departure, frame in zip(self.step.offloads, result.offloaded, strict=True):
            if self.core.resources.pools[frame.group].pages[departure.ref.page].generation != departure.ref.generation:
                self._note_unvouched(frame)
        self.core.apply(self.step, result)
        self.world.counts["tail left"] += len(result.facts.unscrubbed)
        self._count_drafts(result)
        for move in result.facts.received if self.role == "prefill" else ():
            self.world.count_fault("page loaded", move.group)
        self._previous = result if self._following else None
        return True

    @contextmanager
    def _faulty_scrubs(self):
        world = self.world
        is_faulty = self.step.scrubs and not self.process.ranks and world.chance.random() < 4 * world.fault_rate
        faulty = [self.memories[group] for group in self.step.state_groups if is_faulty]
        for memory in faulty:
            memory.zero = partial(faults.zero_all_but_the_tail, memory)
        yield
        for memory in faulty:
            del memory.zero

    def _count_drafts(self, result):
        """Now and then, the scheduler goes on as if a rejected draft had been kept."""
        world = self.world
        for holder, rejected in result.facts.rejected.items():
            world.counts.update({"drafts kept": len(result.samples[holder]) - 1, "drafts rejected": rejected})
            sequence = self.core.scheduler._residents.get(holder)
            if sequence and rejected and world.chance.random() < 4 * world.fault_rate:
                sequence.length += 1
                world.counts["rejected draft kept"] += 1
                world.clients[holder.request].meddled_with = True

    def _abort_a_load(self):
        for client in [self.world.clients[holder.request] for holder in self._loader]:
            if client.outcome is None and self.world.chance.random() < 0.05:
                self.world.end(client, "cancelled")

    def _end_load(self, holder):
        self.world.counts["load aborted"] += holder in self._loader and holder not in self.core.scheduler._started
        self._cancel_load(holder)

    def _note_misloads(self, load, run):
        for wanted, stored in run:
            if stored.frame.manifest.prompt_digest != wanted.expected.prompt_digest:
                self._note_unvouched(stored.frame)
        return self._send_run(load, run)

    def _note_unvouched(self, frame):
        author = int.from_bytes(frame.payload[:4], "little")  # from the first slot's tag
        self.world.unvouched.add(self.world.truth._authors[author].request)

    def _note_output(self, report):
        if isinstance(report, Output):
            self.world.note_output(report)
        self._report(report)

    def _check_quotas(self):
        """By the pool's ledger, and not by the scheduler's own counts."""
        resources = self.core.resources
        for pool in resources.pools:
            leaving = [one.releases for one in resources.scrubber._postponed if one.releases]
            gone = {ref.page for holding in leaving if holding.group == pool.index for ref in holding.pages}
            self._check_quotas_of(
                [p for number, p in enumerate(pool.pages) if p.state == "held" and number not in gone]
            )

    def _check_quotas_of(self, held):
        for tenant, policy in self.core.scheduler._fairness.policies.items():
            own = [page.owner for page in held if page.tenant == tenant] if policy.kv_tokens else []
            assert len(set(own)) <= 1 or len(own) * self.world.page_size <= policy.kv_tokens, (
                f"{tenant} is over its quota"
            )

    def _corrupt_a_table(self):
        world, resident = self.world, self.core.scheduler._residents._all
        if running := [holder for holder, sequence in resident.items() if sequence.verified]:
            holder = world.chance.choice(running)
            neighbour = world.chance.choice(
                [one for one in resident.values() if one.holder != holder] or [resident[holder]]
            )
            index, group = world.chance.choice(list(enumerate(world.groups)))
            if fault := faults.corrupt_table(resident[holder], neighbour, group, index, world.chance):
                world.count_fault(fault, index)
                world.clients[holder.request].meddled_with = True

    def _flip_a_bit(self):
        """No guard and no record can show this, so it is done only to a sequence that will be rechecked."""
        world, resident = self.world, self.core.scheduler._residents._all
        watched = [one for holder, one in resident.items() if one.verified and world.clients[holder.request].is_watched]
        if watched and not (self.process.ranks or world.visible_only):
            sequence, group = world.chance.choice(watched), world.chance.randrange(len(world.groups))
            pool = self.core.resources.pools[group]
            written = [ref.page for ref in pool._held[sequence.holder] if pool.pages[ref.page].written]
            self.memories[group].kv[written[-1], 0] ^= 1 << 20
            world.count_fault("bit flipped", group)
            world.clients[sequence.holder.request].has_flipped_bit = True

    def _intercept(self, message):
        """These faults lie behind the channel, as a bug in either worker would, so only G3 can notice them."""
        world, chance = self.world, self.world.chance
        if not isinstance(message, Frame) or (isinstance(message, Halted) and self.process.kind != "server"):
            self._post(message)
            return
        arriving, inbound = [message], self.core.scheduler._receiver._inbound
        self._clear_at = due = max(self._clear_at, world.now + chance.randint(0, 3))
        if chance.random() < world.fault_rate:
            if chance.random() < 0.2:
                fault, due = "frame delayed", due + chance.randint(1, 3 * PATIENCE_SECONDS * SECOND)
            else:
                others = [transfer for transfer in inbound if transfer != message.transfer]
                fault, arriving = faults.mangle(message, chance, others, world.truth, world.visible_only)
            if isinstance(message, PageFrame):
                world.count_fault(fault, message.group)
            for frame in [message, *arriving]:
                if frame.transfer in inbound and not isinstance(frame, Halted):
                    world.clients[inbound[frame.transfer].expected.holder.request].meddled_with = True
        for frame in arriving:
            heapq.heappush(self._frames, (due, next(self._order), frame))
