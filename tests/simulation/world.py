"""One deployment's life under a seed: a single server, or a cluster of several gateways and workers.

The dispatcher, the workers, their channels, the delivery gate, the recorder, the store and recovery are the product's
own. Only the clock, the network, the event loop and HTTP are simulated.
"""

import random
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from functools import partial

from tenure.engine.api import (
    ROLES,
    Adapter,
    Failure,
    Output,
    Overloaded,
    Progress,
    Rejected,
    Sampling,
    Submission,
    TenantPolicy,
    roles_of,
)
from tenure.engine.assembly import Limits
from tenure.engine.audit.records.facts import Note, OutcomeFact, PageFact, RequestFact, note
from tenure.engine.audit.records.notes import AdapterRequested, RecheckDiffered
from tenure.engine.guards import GuardTripped
from tenure.engine.protocol.messages import Purge
from tenure.engine.ranks.group import RankGroup
from tenure.engine.scheduling.speculation import StepCosts
from tenure.gateway.generation.delivery import DeliveryGate
from tenure.ops.drill.shadow import Truth
from tenure.ops.loading.weightless import weightless_runtime
from tests.simulation import faults
from tests.simulation.adapters import Adapters
from tests.simulation.network import SECOND, Network
from tests.simulation.processes import PATIENCE_SECONDS, Process
from tests.simulation.ranks import Careless
from tests.support.rig import VOCABULARY, expected_output, groups_of

TENANTS = "a", "b", "c"
# The rules of each model's cache groups, as `groups_of` takes them.
MODELS = (
    ["all", "window", "state"],
    ["all"],
    ["state", "window", "all"],
    ["window"],
    ["all", 2, "window"],
    ["state", "state"],
)
TIERS = ["host", "disk"], ["disk"], [], ["host"], ["host", "disk"]


def rules_of(seed):
    """Each model gets an even seed and an odd one, so a single server and a cluster."""
    return MODELS[seed // 2 % len(MODELS)]


@dataclass(eq=False)
class Client:
    key: int
    tenant: str
    prompt: tuple
    max_tokens: int
    gateway: Process = field(repr=False)
    gate: DeliveryGate = field(repr=False)
    model: str | None
    adapter: Adapter | None = None
    stored: bytes = b""  # its adapter's
    attempt: int = 0
    events: deque = field(default_factory=deque)
    held: Output | None = None  # in the gate, waiting for the log
    producers: set = field(default_factory=set)  # those whose output has passed the gate's check
    tokens: list = field(default_factory=list)
    sources_when_delivered: set = field(default_factory=set)
    cached: int = 0
    outcome: str | None = None
    meddled_with: bool = False  # so it has an excuse to fail
    is_watched: bool = False
    recheck: str | None = None
    processors: set = field(default_factory=set)  # the kinds that have run its steps
    was_retried: bool = False
    has_flipped_bit: bool = False
    lost_steps: bool = False  # a killed worker took some of its records with it. Nothing came of those steps (A3).


class World:
    task = "generate"

    def __init__(self, seed, connection, broken=(), visible_only=False):
        self.seed = seed
        self.chance = chance = random.Random(seed)
        self.connection, self.visible_only = connection, visible_only
        self.guards, self.delivery = faults.guards_without(broken, chance)
        self.group_class = Careless if "ranks" in broken else RankGroup
        self.truth, self.counts, self.clients, self.live = Truth(), Counter(), {}, []
        self.adapters = Adapters(self, TENANTS)
        self.page_size = chance.choice([2, 3, 4, 8])
        self.groups = self.new_groups()
        self.positions = chance.randint(3, 24) * self.page_size
        self.pages = {role: [self._pool_size(role, group) for group in self.groups] for role in ROLES}
        self.tier_names = TIERS[seed % len(TIERS)]
        self.limits = Limits(
            max_requests=chance.randint(4, 30),
            max_batch=chance.randint(1, 10),
            chunk_tokens=chance.randint(3, 40),
            cache_seconds=chance.choice([3, 100] if self.tier_names else [0, 1, 3, 100]),
            patience_seconds=PATIENCE_SECONDS,
            sent_bytes=chance.choice([50, 200, 10**6]),
        )
        by_row = [1 + rows / 20 for rows in range(chance.randint(3, 40))]
        self.step_costs = chance.choice([None, StepCosts(by_row), *[StepCosts(by_row, [0.1] * len(by_row))] * 2])
        self._asked = deque(maxlen=8)
        # The writers of pages that came back from a tier for another prefix (without G3), or that were offloaded after
        # they had been allocated again (without G5).
        self.unvouched = set()
        self.window = self.new_runtime().window(None, self.guards)
        self.fault_rate, self.message_fault_rate = chance.choice([0, 0.01, 0.05]), chance.choice([0, 0.001, 0.005])
        self.prefixes = [tuple(chance.choices(range(1, 9), k=100)) for _ in range(2)]
        quotas = [None, None, chance.randint(1, self.positions)]
        self.policies = {
            t: TenantPolicy(chance.choice([0.001, 1, 1, 3]), *chance.choices(quotas, k=2)) for t in TENANTS
        }
        self.now, self.network = 0, Network(self)
        self._behind = {}  # the requests whose data each token came from

        self.is_cluster = seed % 2 == 1
        self.models = ["small", "large"] if seed % 7 == 3 else [None]
        self.commit_rate = 0.5 if self.is_cluster else 0.15
        self.processes, self.boots = {}, {}  # those that live, by name; and all that there have been, by chain
        sizes = {"gateway": 2} | dict.fromkeys(roles_of(self.task), 3) if self.is_cluster else {"server": 1}
        for kind, most in sizes.items():
            for model in self.models if kind in ROLES else [None]:
                for number in range(chance.randint(1, most)):
                    self.boot(f"{kind}-{number}/{model}" if model else f"{kind}-{number}")

    def _pool_size(self, role, group):
        """Decode can hold the longest sequence, and prefill often cannot."""
        if role == "prefill":
            return self.chance.randint(1 if group.is_state else 2, 12)
        longest = self.positions // self.page_size
        return self.chance.randint(min(group.most_pages, longest), longest)

    def new_groups(self):
        return groups_of(rules_of(self.seed), self.page_size, self.chance.randint(1, 3 * self.page_size))

    def new_max_tokens(self):
        return self.chance.choice([0, *[1, 2, 3, 5, 12] * 2])

    def expected(self, client, length):
        rank = client.adapter.rank if client.adapter else 0
        return expected_output(client.prompt, length, self.groups, client.stored, rank)

    def new_runtime(self):
        runtime = weightless_runtime(self.groups, self.pages, self.positions, VOCABULARY, self.adapters.pool_pages)
        return replace(runtime, step_costs=self.step_costs)

    def boot(self, name):
        process = self.processes[name] = Process(self, name)
        self.boots[process.head.chain] = process

    def run(self, requests):
        chance = self.chance
        while len(self.clients) < requests:
            if chance.random() < 0.35:
                self.submit()
            if chance.random() < self.fault_rate:
                self.misfortune()
            if len(self.models) > 1 and not self.visible_only and chance.random() < 0.005:
                self.confuse_the_models()
            if self.live and chance.random() < (0.01 if self.is_cluster else 0.02):
                self.end(chance.choice(self.live), "cancelled")
            self.turn()

        self.fault_rate, self.message_fault_rate, deadline = 0, 0, self.now + 2000 * SECOND
        while self.live or not all(process.is_idle for process in self.processes.values()):
            assert self.now < deadline, "a request never ended, or a page never came back"
            if not self.live:
                for worker in (worker for process in self.processes.values() for worker in process.workers):
                    worker.core.post(Purge())
                self.now += 5
            self.turn()

    def turn(self):
        self.now += 1
        self.network.deliver()
        for process in list(self.processes.values()):
            process.turn()
        for client in [client for client in self.live if client.events or client.held]:
            if self.now >= client.gateway.paused_until:
                self.serve(client)

    # What the HTTP gateway does for a request

    def submit(self):
        chance, [tenant] = self.chance, self.chance.choices(TENANTS, weights=(5, 1, 1))
        gateway = chance.choice([process for process in self.processes.values() if process.dispatchers])
        if self.now < gateway.paused_until:
            return
        length = chance.choice(
            [self.window - 1, self.window, *(chance.randint(1, chance.randint(1, self.window)) for _ in range(14))]
        )
        shared = chance.choice(self.prefixes)[: chance.choice([0, length, chance.randint(0, length)])]
        key, prompt = gateway.mint_id(), (*shared, *chance.choices(range(1, 9), k=length - len(shared)))
        adapter, salt = self.adapters.choose(tenant), chance.choice(["", "", "x", None])
        if self.tier_names and self._asked and chance.random() < 0.3:  # a chat comes back after others have had a turn
            tenant, prompt, salt = chance.choice(self._asked)
            adapter, length = self.adapters.choose(tenant) if chance.random() < 0.3 else None, len(prompt)
        if salt is not None and not adapter and length > self.page_size:
            self._asked.append((tenant, prompt, salt))
        gate = DeliveryGate(gateway, self.delivery, request=key, tenant=tenant)
        client = Client(key, tenant, prompt, self.new_max_tokens(), gateway, gate, self.models[key % len(self.models)])
        client.adapter = adapter
        client.stored = self.adapters.shelf.get(adapter, b"")
        self.truth.expect(key, tenant, prompt, salt, adapter)
        try:
            client.is_watched = chance.random() < 0.2
            gateway.dispatchers[client.model].submit(
                [
                    Submission(
                        key,
                        tenant,
                        prompt,
                        client.max_tokens,
                        Sampling(score_prompt=not client.max_tokens and self.task == "generate"),
                        salt,
                        adapter=adapter,
                    )
                ],
                partial(self.notify, client),
                partial(self.rechecked, client) if client.is_watched else None,
            )
        except Overloaded:
            return
        except Rejected:
            client.outcome = "rejected"
        self.clients[key] = client
        gateway.append(RequestFact(key, str(key), self.now, tenant, "key", None, None, client.model or "m", length))
        if adapter:
            gateway.append(note(AdapterRequested(adapter.digest, adapter.pseudonym), key))
        self.live.append(client)
        if client.outcome:
            self.end(client, client.outcome)

    def notify(self, client, event):
        client.events.append(event)
        client.was_retried |= event.holder.attempt > 0
        if isinstance(event, Output):
            self.truth.carry(event.holder, self._behind[event.holder, event.index])

    def rechecked(self, client, outcome):
        assert client.recheck is None
        client.recheck = outcome.result
        self.counts[f"recheck {outcome.result}"] += 1
        if outcome.result == "differed":
            client.gateway.append(
                note(RecheckDiffered("req", -1, outcome.sequence, outcome.token, outcome.worker), client.key)
            )

    def count_fault(self, fault, group):
        self.counts.update([fault, f"{fault} in {self.groups[group].rule}"])

    def note_output(self, output):
        """An earlier attempt may have read more than ever reached the gateway, so only this one's reads count."""
        holder = output.holder
        self._behind[holder, output.index] = self.truth._attempts[holder].certain | {holder.request}

    def serve(self, client):
        while client.outcome is None and (client.held or client.events):
            if not client.held:
                self._take(client, client.events.popleft())
                continue
            client.gate.begin_delivery()
            if not client.gate.release():
                return
            output, client.held = client.held, None
            client.tokens.append(output.sample.vector or output.sample.token)
            client.sources_when_delivered |= self._behind[output.holder, output.index]
            if output.finish:
                self.end(client, "completed")

    def _take(self, client, event):
        if isinstance(event, Progress):
            client.gate.follow(0, event)
            client.attempt, client.cached = event.holder.attempt, client.cached + event.cached_tokens
        elif isinstance(event, Failure):
            self.counts[f"stopped by {event.guard or event.code}"] += 1
            client.meddled_with |= any(self.counts[fault] for fault in self._excuses(event.code))
            client.meddled_with |= event.code.startswith("adapter_") and self.adapters.is_spoilt(client.adapter)
            if event.guard == "G2" and "reached a worker of" in event.detail:
                self.counts["stopped at another model's worker"] += 1
                client.meddled_with = client.gateway.confused_until > 0
            self.end(client, "failed")
        else:
            try:
                client.held = client.gate.take(0, event, lambda output: output)
            except GuardTripped:
                self.counts["stopped by G7"] += 1
                self.end(client, "failed")
            else:
                client.producers.add(event.holder)

    def _excuses(self, code):
        """The faults elsewhere for which a request may end with that error."""
        outages = ["message lost", "message delayed", "message reordered", "worker killed", "process paused"]
        silences = ["prefill worker silent", *([*outages, "database stalled"] if self.is_cluster else [])]
        return {"transfer_timeout": silences, "worker_unavailable": outages}.get(code, [])

    def end(self, client, outcome):
        client.gateway.dispatchers[client.model].cancel(client.key, 0)
        client.outcome = outcome
        client.gateway.append(OutcomeFact(client.key, outcome, None, None, len(client.tokens)))
        self.live.remove(client)

    # Faults

    def misfortune(self):
        chance, draw = self.chance, self.chance.random()
        process = chance.choice(list(self.processes.values()))
        if draw < (0.06 if self.is_cluster else 0.03):
            self.kill(process)
        elif draw < 0.15:
            self.counts["database stalled"] += 1
            process.log_stalled_until = self.now + chance.randint(5, 3 * SECOND)
        elif draw < 0.2:
            until = self.now + chance.randint(SECOND, 3 * PATIENCE_SECONDS * SECOND)
            if process.kind in ("server", "prefill"):
                self.counts["prefill worker silent"] += 1
                process.workers[0].hung_until = until
            elif draw < 0.17:
                self.counts["process paused"] += 1
                process.paused_until = until
        elif holders := [client for client in self.live if client.held]:
            owner, wrong = chance.choice(holders), chance.choice(self.live)
            if owner.held.holder.request != wrong.key and owner.gateway is wrong.gateway and wrong.gate._holders:
                self.counts["output misrouted"] += 1
                wrong.meddled_with = True
                wrong.events.appendleft(owner.held)

    def confuse_the_models(self):
        """For a while, a gateway routes requests, and so their transfers, to any model's workers."""
        self.counts["models confused"] += 1
        gateway = self.chance.choice([process for process in self.processes.values() if process.dispatchers])
        gateway.confused_until = self.now + 2 * SECOND

    def kill(self, process):
        self.counts[f"{process.kind if process.dispatchers else 'worker'} killed"] += 1
        # An outcome that was not yet durable dies with the process too.
        unlogged = {record.fact.request for record in process.buffer if type(record.fact) is OutcomeFact}
        for client in self.clients.values():
            if client.gateway is process and (client.outcome is None or client.key in unlogged):
                client.outcome = "lost"
        for fact in (record.fact for record in process.buffer if type(record.fact) is Note):
            if fact.kind == RecheckDiffered.kind:
                self.clients[fact.request].recheck = "lost"
        for fact in (record.fact for record in process.buffer if type(record.fact) is PageFact):
            self.clients[fact.request].lost_steps = True
        self.live = [client for client in self.live if client.outcome is None]
        process.kill()
        self.boot(process.name)
