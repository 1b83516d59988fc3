"""Puts the engine's core together from its parts. Nothing here has a socket, a clock or a thread."""

import itertools
import math
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tenure.engine.api import ROLES, Task, roles_of
from tenure.engine.audit.records.core_notes import PoolDeclared
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.facts import DurableJournal, PoolFact, Rule, note
from tenure.engine.execution.executor import Executor
from tenure.engine.execution.step import AdapterPacker
from tenure.engine.guards.access import AccessChecker
from tenure.engine.guards.admission import Admission
from tenure.engine.guards.launch import LaunchGate
from tenure.engine.guards.namespace import Namespace
from tenure.engine.guards.scrub import Scrubber
from tenure.engine.guards.transfer import TransferVerifier
from tenure.engine.kv.adapter_recorder import AdapterRecorder
from tenure.engine.kv.groups import CacheGroup, adapter_group
from tenure.engine.kv.pages import PagePool
from tenure.engine.kv.pools import Pools
from tenure.engine.kv.prefix_cache import PrefixCache
from tenure.engine.kv.recorder import Recorder
from tenure.engine.kv.slot_recorder import SlotRecorder
from tenure.engine.kv.state_recorder import StateRecorder
from tenure.engine.offload.ledger import TierPool, TierRecorder
from tenure.engine.offload.loader import Loader
from tenure.engine.offload.offloader import Offloader
from tenure.engine.offload.tier import Tier
from tenure.engine.offload.tier_cache import TierCache
from tenure.engine.protocol.channel import Channel, LocalChannel
from tenure.engine.protocol.messages import Address
from tenure.engine.protocol.outbox import Outbox
from tenure.engine.scheduling.adapter_cache import AdapterCache
from tenure.engine.scheduling.adapter_loading import AdapterLoader
from tenure.engine.scheduling.chunks import ChunkBudget
from tenure.engine.scheduling.decode import BatchLimits, DecodeScheduler
from tenure.engine.scheduling.dispatcher import Dispatcher
from tenure.engine.scheduling.prefill import PrefillScheduler
from tenure.engine.scheduling.prefill_pages import PrefillPages
from tenure.engine.scheduling.recomputing import Recomputer
from tenure.engine.scheduling.resources import WorkerResources
from tenure.engine.scheduling.routing import Peer, Router
from tenure.engine.scheduling.speculation import StepCosts
from tenure.engine.scheduling.worker import Scheduler, Worker

_POOL_NUMBERS_APART = 1 << 24  # a worker's first pool has the worker's own number, and its others follow this far apart
_ADAPTER_POOL = 127  # the place of its pool of adapters among those
_FIRST_POOL_OF = {"host": 32, "disk": 64}  # among a worker's pools
_MOST_PAGES = 2**31 - 1  # that the log can number


@dataclass(frozen=True)
class Guards:
    """The classes of guards G1 to G6. No setting changes them: only code that passes its own class can replace one."""

    launch: type[LaunchGate] = LaunchGate
    admission: type[Admission] = Admission
    transfer: type[TransferVerifier] = TransferVerifier
    access: type[AccessChecker] = AccessChecker
    scrub: type[Scrubber] = Scrubber
    namespace: type[Namespace] = Namespace


@dataclass(frozen=True)
class Limits:
    max_requests: int = 1024
    max_batch: int = 256
    chunk_tokens: int = 256
    cache_seconds: int = 300
    min_batch: int = 16
    sent_bytes: int = 256 << 20  # the most KV that one prefill step sends to decode
    patience_seconds: int = 120  # how long decode waits for a transfer whose sender has gone silent


class AdapterFormat(NamedTuple):
    """How a model's adapters lie in pages."""

    page_bytes: int
    pack: AdapterPacker


@dataclass(frozen=True)
class ModelRuntime:
    """A loaded model and its pools, as far as the core needs to know them."""

    fingerprint: str
    positions: int
    vocabulary: int
    end_tokens: frozenset[int]
    groups: tuple[CacheGroup, ...]  # the size of the first one's pool is the one that operators set and see
    executors: Mapping[str, Executor]  # by role
    doubling_position: float = math.inf  # see ChunkBudget
    chunk_tokens: int = 256  # the prefill chunk that suits the device, used unless a setting overrides it
    brief_chunk: int = sys.maxsize  # the tokens that one step can take without making others wait noticeably
    free_rows: int = 16  # about the batch size at which decode stops being memory-bound, so more rows cost time
    step_costs: StepCosts | None = None  # given if decode is to speculate
    draft: str = ""  # the fingerprint of a draft model that keeps KV of its own, in cache groups after the model's
    weights: str = "none"  # a digest of the checkpoint's tensors, by which a kill switch knows the model
    plans_ahead: bool = False  # for a GPU, whose steps leave the processor free to plan the next one
    task: Task = "generate"
    bidirectional: bool = False  # every token attends to its whole prompt, which must therefore go in one step
    dimensions: int = 0  # of each vector, if the model gives vectors
    is_normalized: bool = False  # each vector has length 1
    adapters: AdapterFormat | None = None  # given if the model takes adapters

    def __post_init__(self) -> None:
        if len({group.name for group in self.groups}) < len(self.groups):
            raise ValueError("Two cache groups have one name, so the log could not tell them apart.")

    @property
    def page_size(self) -> int:
        return self.groups[0].page_size

    @property
    def token_bytes(self) -> int:
        return sum(group.slot_bytes for group in self.groups if not group.is_state)

    def longest_sequence(self, role: str) -> int:
        """By the pools as they were really allocated (G1)."""
        memories = self.executors[role].memories
        return min(group.longest_sequence(memory.pages) for group, memory in zip(self.groups, memories, strict=True))

    def window(self, configured: int | None, guards: Guards) -> int:
        pools = {role: self.longest_sequence(role) for role in roles_of(self.task) if role in self.executors}
        return guards.launch().choose_window(
            wanted_window(configured, self.task, self.positions), self.positions, pools
        )


def wanted_window(configured: int | None, task: Task, positions: int) -> int | None:
    """One setting often stands for all of a server's models, and an encoder has few positions."""
    return min(configured, positions) if configured and task != "generate" else configured


@dataclass(frozen=True)
class WorkerFactory:
    """Builds the workers of one process."""

    runtime: ModelRuntime
    limits: Limits
    guards: Guards
    outbox: Outbox
    digests: Digests
    connect: Callable[[Address], Channel]
    mint_id: Callable[[], int]
    model: str | None = None  # its name, if there are several
    tiers: Sequence[Tier] = ()  # for prefill's cache to offload to, the fastest first

    def build(
        self,
        role: str,
        name: str,
        number: int,
        tenant: str | None = None,
        load: Callable[[], int] | None = None,
        pseudonym: str | None = None,
    ) -> Worker:
        """`load` counts the sequences that wait for this worker's steps. The default counts only the worker's own.

        A worker that is dedicated to `tenant` logs that under the tenant's `pseudonym`, if it has one.
        """
        runtime, journal, pools = self.runtime, self.outbox.journal, list[PagePool]()
        executor, generations, adapters = runtime.executors[role], itertools.count(1), None

        def declare(group: CacheGroup, pages: int, place: int, *, worker: str = name, purpose: str = role) -> int:
            """Logs a pool, and returns its number."""
            pool = number + place * _POOL_NUMBERS_APART
            journal.append(
                PoolFact(pool, worker, purpose, pages, group.slots, runtime.fingerprint, pseudonym or tenant)
            )
            journal.append(note(PoolDeclared(pool, group.name, group.rule, group.window)))
            return pool

        def tier_pool(tier: Tier, index: int, group: CacheGroup) -> TierPool:
            """It is logged with as many pages as would fill the whole tier."""
            pages, place = min(tier.size // group.page_bytes, _MOST_PAGES), _FIRST_POOL_OF[tier.name] + index
            pool = declare(group, pages, place, worker=f"{name}-{tier.name}", purpose=tier.name)
            return TierPool(group, index, pool, TierRecorder(journal, group, index=index, pool=pool), generations)

        def logged_pool(group: CacheGroup, pages: int, recorder: type[Recorder], place: int) -> PagePool:
            pool = declare(group, pages, place)
            return PagePool(
                group, len(pools), pages, recorder(journal, group, index=len(pools), pool=pool), generations
            )

        for group, memory in zip(runtime.groups, executor.memories, strict=True):
            group = replace(group, rule=Rule.WHOLE) if runtime.bidirectional else group
            pools.append(
                logged_pool(group, memory.pages, StateRecorder if group.is_state else SlotRecorder, len(pools))
            )
        if runtime.adapters and executor.adapter_memory:
            group = adapter_group(runtime.adapters.page_bytes)
            adapters = logged_pool(group, executor.adapter_memory.pages, AdapterRecorder, _ADAPTER_POOL)
        own = Pools(pools, journal, number, adapters)
        admission = self.guards.admission(runtime.positions, runtime.vocabulary, mint_seed, self.model)
        guards = admission, self.guards.access(), self.guards.scrub(own)
        resources = WorkerResources(name, number, tenant, role, runtime.fingerprint, own, *guards)
        tiers = self.tiers if role == "prefill" and self.limits.cache_seconds and not runtime.bidirectional else ()
        tier_pools = {tier: [tier_pool(tier, *group) for group in enumerate(runtime.groups)] for tier in tiers}
        make_scheduler = partial(self._prefill, load, tier_pools) if role == "prefill" else self._decode
        return Worker(resources, make_scheduler, self._adapters, self.outbox, self.connect)

    def _adapters(self, worker: Worker) -> AdapterCache | None:
        if not (pool := worker.resources.pools.adapters):
            return None
        loader = AdapterLoader(lambda *wanted: worker.read_adapter(*wanted), pool.group.page_bytes)
        key = self.guards.namespace().adapter_key
        return AdapterCache(worker.resources, pool, key, loader, worker.scheduler.receive, worker.report)

    def _prefill(
        self, load: Callable[[], int] | None, tier_pools: Mapping[Tier, Sequence[TierPool]], worker: Worker
    ) -> Scheduler:
        runtime, limits, resources = self.runtime, self.limits, worker.resources
        brief_tokens = min(limits.chunk_tokens, runtime.brief_chunk)

        def chunk_tokens() -> int:
            others_wait = (load() if load else len(worker.attempts)) > 1
            return brief_tokens if others_wait else limits.chunk_tokens

        key = self.guards.namespace().key
        cache = PrefixCache(resources.pools, resources.scrubber.retire, key, self.digests, limits.cache_seconds)
        offloader = self._offloader(worker, cache, tier_pools)
        pages = PrefillPages(resources, cache, limits.chunk_tokens)
        chunk = ChunkBudget(chunk_tokens, brief_tokens, runtime.doubling_position, limits.sent_bytes)
        recomputer = Recomputer(pages, chunk, lambda: not (load and load()), worker.report)
        return PrefillScheduler(resources, cache, offloader, pages, chunk, recomputer, worker.report, worker.send_frame)

    def _offloader(
        self, worker: Worker, cache: PrefixCache, tier_pools: Mapping[Tier, Sequence[TierPool]]
    ) -> Offloader:
        resources, below = worker.resources, None
        for tier, pools in reversed(list(tier_pools.items())):
            below = TierCache(
                tier,
                pools,
                journal=self.outbox.journal,
                scrub=self.guards.scrub,
                cache=cache,
                below=below,
                mint_id=self.mint_id,
            )
            resources.tiers.insert(0, below)
        offloader = Offloader(
            resources.tiers,
            Loader(resources.pools, self.guards.transfer(self.runtime.groups), lambda: worker.on_post()),
            pools=resources.pools,
            access=resources.access,
            fingerprint=resources.fingerprint,
            mint_id=self.mint_id,
        )
        cache.tiers = offloader if resources.tiers else None
        return offloader

    def _decode(self, worker: Worker) -> Scheduler:
        runtime, limits, resources = self.runtime, self.limits, worker.resources
        verifier = self.guards.transfer(runtime.groups)
        most_rows = max(limits.min_batch, min(limits.max_batch, runtime.brief_chunk))
        batch = BatchLimits(limits.max_batch, limits.min_batch, most_rows, runtime.step_costs)
        return DecodeScheduler(resources, verifier, runtime.end_tokens, batch, limits.patience_seconds, worker.report)


def build_dispatcher(
    *,
    window: int,
    vocabulary: int,
    page_size: int,
    max_requests: int,
    guards: Guards,
    outbox: Outbox,
    mint_id: Callable[[], int],
    model: str | None = None,
    task: Task = "generate",
) -> Dispatcher:
    admission = guards.admission(window, vocabulary, mint_seed, model)
    return Dispatcher(admission, Router(guards.namespace(), page_size), outbox, mint_id, max_requests, task)


def build_in_process(
    runtime: ModelRuntime,
    window: int,
    limits: Limits,
    guards: Guards,
    journal: DurableJournal,
    digests: Digests,
    mint_id: Callable[[], int],
    model: str | None = None,
    index: int = 0,
    tiers: Sequence[Tier] = (),
) -> tuple[Dispatcher, dict[str, Worker]]:
    """A dispatcher and a worker for each role, joined by local channels. The caller runs the workers' steps.

    If the process has several models, `model` is this one's name, and `index` its place among them.
    """
    outbox = Outbox(journal)
    dispatcher = build_dispatcher(
        window=window,
        vocabulary=runtime.vocabulary,
        page_size=runtime.page_size,
        max_requests=limits.max_requests,
        guards=guards,
        outbox=outbox,
        mint_id=mint_id,
        model=model,
        task=runtime.task,
    )

    def connect(_: Address) -> Channel:
        return LocalChannel(workers["decode"].accept)

    factory = WorkerFactory(runtime, limits, guards, outbox, digests, connect, mint_id, model, tiers)
    roles = dict(enumerate(roles_of(runtime.task), start=index * len(ROLES)))  # by the worker's number
    workers = {role: factory.build(role, f"{role}-{index}", n, load=dispatcher.__len__) for n, role in roles.items()}
    dispatcher.router.peers = {n: Peer(Address(n), role, status=workers[role]) for n, role in roles.items()}
    for peer in dispatcher.router.peers.values():
        dispatcher.attach(peer, LocalChannel(workers[peer.pool].accept))
    return dispatcher, workers


def mint_seed() -> int:
    return secrets.randbits(63)
