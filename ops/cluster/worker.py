"""Runs a cluster's worker: opens its chain in the audit log, serves until it is drained, and closes the chain."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import asdict, replace
from opentelemetry.metrics import Meter
from sqlalchemy.exc import SQLAlchemyError

from tenure.engine.assembly import Guards, ModelRuntime
from tenure.engine.audit import control
from tenure.engine.audit.errors import cause_of
from tenure.engine.audit.records.actions import ChainOpened, Member
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.writing import Database, DeadChain, LogWriter, read_head
from tenure.engine.cluster.grammars import RequestGrammars
from tenure.engine.cluster.roster import RosterEntry, read_roster
from tenure.engine.cluster.trust import Trust
from tenure.engine.cluster.worker_side import WorkerServer
from tenure.engine.offload.tier import Tier
from tenure.engine.scheduling.worker import Worker
from tenure.gateway.chat.grammar import Grammars
from tenure.gateway.telemetry.metrics import observed, watch_pools
from tenure.gateway.tenancy.adapters.store import AdapterStore
from tenure.kernels.cpu import instruction_sets
from tenure.ops.loading.boot import Loaded, engine_limits, model_setup
from tenure.ops.loading.build import build_id
from tenure.ops.settings import Settings
from tenure.ops.settings.sources import load_settings

log = logging.getLogger(__name__)

# How long decode waits on a silent transfer. It is long because a sender that is cut off closes its channel, so silence
# on an open channel only means that the sender has a queue.
_PATIENCE_SECONDS = 3600
_ROSTER_SECONDS = 2

T = TypeVar("T")


@dataclass(frozen=True)
class WorkerSpec:
    """Everything that a gateway passes to a worker when it starts it."""

    settings: Settings
    database_url: str
    entry: RosterEntry
    secret: bytes
    owner: str  # together with the worker's name, this identifies any chain that an earlier run of it left open
    adapters_key: bytes = field(repr=False)
    gpu_share: float = 1  # the part of its card's memory that it may use
    offload_parts: int = 1  # how many workers divide the sizes of the tiers among them


def for_this_host(settings: Settings) -> Settings:
    """The node's own instruction set comes first. The gateway's applies only to a processor that can run it."""
    if not settings.shares_cluster:
        return settings
    chosen = load_settings({"instruction_set": None}, None).instruction_set or settings.instruction_set
    if chosen and chosen not in instruction_sets.runnable():
        log.warning("The gateway's --instruction-set %s is ignored here. %s.", chosen, instruction_sets.in_words())
        return settings.model_copy(update={"instruction_set": None, "device": "cpu"})
    return settings.model_copy(update={"instruction_set": chosen})


async def work(
    spec: WorkerSpec,
    loaded: Loaded[ModelRuntime],
    listener: socket.socket,
    meter: Meter,
    started: Callable[[], None],
    guards: Guards | None = None,
    tiers: Sequence[Tier] = (),
) -> None:
    settings, entry, runtime, guards = spec.settings, spec.entry, loaded.runtime, guards or Guards()
    trust, database = Trust.of(spec.secret), Database(spec.database_url)
    # The build covers only the Python source, which is what decides the messages. The processor, the compiled kernels
    # and torch may all differ, unless that makes the arithmetic another.
    traits = {"model": settings.model, "build": build_id(), "dtype": loaded.dtype}
    traits |= {"arithmetic": loaded.fingerprint.arithmetic}
    identity = {"revision": loaded.commit, "fingerprint": runtime.fingerprint, "draft": runtime.draft}
    identity |= {"quantization": loaded.quantization, "weights": runtime.weights}
    numbers = {
        "fingerprint_parts": loaded.fingerprint._asdict(),
        "page_size": runtime.page_size,
        "vocabulary": runtime.vocabulary,
        "end_tokens": sorted(runtime.end_tokens),
        "task": runtime.task,
        "dimensions": runtime.dimensions,
        "is_normalized": runtime.is_normalized,
    }
    sizes = runtime.executors[entry.pool].memories[0].pages * runtime.page_size, runtime.positions, runtime.token_bytes
    host, port = listener.getsockname()[:2]
    all_traits, ranks = {**traits, **identity, **numbers}, settings.ranks_of(entry.pool)
    owner = entry.pseudonym or entry.tenant
    member = Member(
        entry.name,
        entry.pool,
        owner,
        host,
        port,
        *sizes,
        all_traits,
        ranks,
        entry.model,
        runtime.longest_sequence(entry.pool),
    )
    grammars = Grammars(loaded.vocabulary, runtime.end_tokens)
    if runtime.task == "generate":
        grammars.warm_up()

    def register() -> Head:
        database.watch()
        with database.read() as connection:
            dead = DeadChain.left_by(connection, instance := f"{spec.owner}/{entry.name}")
        setup = replace(model_setup(settings, loaded), cluster=trust.cluster)
        with control.change(database, entry.name) as change:
            for dead_chain in dead:
                dead_chain.fence(change)
            return change.open_chain(ChainOpened(**asdict(setup), instance=instance, worker=member))

    def close() -> None:
        with control.change(database, entry.name) as change:
            change.close_chain(writer.head)

    try:
        writer = LogWriter(database, await _in_the_end(database, register))
        limits = engine_limits(settings, runtime, patience_seconds=_PATIENCE_SECONDS)
        adapters = AdapterStore(database, spec.adapters_key).load
        server = WorkerServer(
            entry, runtime, limits, guards, writer, trust, RequestGrammars(grammars.from_source), adapters, tiers
        )
        watch_pools(meter, lambda: [server.worker.summary])
        meter.create_observable_gauge(
            "tenure.log.lag", observed(lambda: {entry.name: writer.lag_seconds}, "worker"), "s"
        )
        started()
        async with asyncio.TaskGroup() as tasks:
            writing = tasks.create_task(writer.run())
            watching = tasks.create_task(_drain_when_told(database, entry.name, server.worker))
            await server.run(listener, settings.drain_seconds)
            writing.cancel()
            watching.cancel()
        await _in_the_end(database, close)
    finally:
        database.close()


async def _drain_when_told(database: Database, name: str, worker: Worker) -> None:
    """Gateways tell a worker at once, but a retired cell has none left."""
    seen: Head | None = None

    def is_drained() -> bool:
        nonlocal seen
        with suppress(SQLAlchemyError), database.read() as connection:  # the log's writer reports such an error
            if (head := read_head(connection, CONTROL_CHAIN)) != seen:
                entry, seen = read_roster(connection).get(name), head
                return bool(entry and entry.drained)
        return False

    while not await asyncio.to_thread(is_drained):  # noqa: ASYNC110
        await asyncio.sleep(_ROSTER_SECONDS)
    worker.drain()


async def _in_the_end(database: Database, commit: Callable[[], T]) -> T:
    while True:
        try:
            return await asyncio.to_thread(commit)
        except SQLAlchemyError as error:
            log.error("Cannot write to %s: %s. Trying again.", database, cause_of(error))
            await asyncio.sleep(2)
