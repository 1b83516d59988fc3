"""Wires a server together, and starts and stops its parts in the right order."""

import asyncio
import dataclasses
import logging
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from tenure.engine.api import AdapterSource
from tenure.engine.assembly import Guards, ModelRuntime
from tenure.engine.audit import control
from tenure.engine.audit.custody import Home, prepare_to_serve
from tenure.engine.audit.proving import NoteKey, Panel, current_log_key
from tenure.engine.audit.questions import ReplayRound
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.writing import Database, LogWriter, fence_dead_chains
from tenure.engine.execution.turns import Turns
from tenure.engine.offload.tier import Tier
from tenure.gateway.chat.grammar import STACK_BYTES
from tenure.gateway.generation.delivery import DeliveryChecker
from tenure.gateway.generation.enforcement import Enforcement
from tenure.gateway.generation.intake import Intake
from tenure.gateway.generation.live_audit import LiveAudit
from tenure.gateway.generation.outlet import Delivery
from tenure.gateway.generation.pacing import StreamPacer
from tenure.gateway.generation.rechecks import Rechecks
from tenure.gateway.generation.served_model import ServedModels
from tenure.gateway.generation.service import Service
from tenure.gateway.generation.tally import UsageTally
from tenure.gateway.http.cpu_budget import CpuBudgets
from tenure.gateway.telemetry.metrics import Metrics
from tenure.gateway.tenancy.adapters.registering import Registry
from tenure.gateway.tenancy.adapters.store import AdapterStore
from tenure.gateway.tenancy.controls import Controls
from tenure.gateway.tenancy.meter import Meter
from tenure.gateway.tenancy.remote_usage import RemoteUsage
from tenure.gateway.watchdog.auditor import Auditor
from tenure.gateway.watchdog.clock import ClockWatch
from tenure.gateway.watchdog.sightings import ask_witnesses
from tenure.gateway.watchdog.tree_keeper import TreeKeeper
from tenure.gateway.watchdog.witnessing import Witnessing
from tenure.ops.file_limit import requests_of_one_caller
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.remote import Remote
from tenure.ops.serving.launches import Launch, Transport, opening, pass_launch_gate
from tenure.ops.settings import Settings
from tenure.ops.storage.data_dir import home_of, located
from tenure.ops.storage.inquiries import inquiry_into
from tenure.ops.telemetry.export import Telemetry

log = logging.getLogger(__name__)

_WIND_DOWN_SECONDS = 10


@dataclass(frozen=True)
class Parts:
    settings: Settings
    loaded: Sequence[Loaded[ModelRuntime | Remote]]  # one for each of the settings' models
    database: Database
    telemetry: Telemetry = field(default_factory=Telemetry)
    guards: Guards = field(default_factory=Guards)
    delivery: DeliveryChecker = field(default_factory=DeliveryChecker)
    auditor: type[Auditor] = Auditor
    catch_up: Callable[[int], ReplayRound] | None = None  # runs a round of live replay. By default a thread does.
    adapter_source: AdapterSource | None = None  # by default, the workers load adapters from the database
    tiers: Sequence[Tier] = ()  # to which all of the models offload


@asynccontextmanager
async def running(parts: Parts) -> AsyncIterator[Service]:
    """The engine and its log, with no port open. If a part of it dies, the block is ended with the error."""
    settings = located(parts.settings, parts.database)
    threading.stack_size(STACK_BYTES)
    prepare_to_serve(home := home_of(settings, parts.database))
    launches = pass_launch_gate(settings, parts.loaded, parts.guards)
    digests, loop = home.keys.digests(), asyncio.get_running_loop()
    with parts.database.read() as connection:
        log_key = current_log_key(connection, digests)
    writer = _open_log(parts, home, launches, log_key)
    adapters = AdapterStore(parts.database, digests.adapters_key())
    Registry(adapters, partial(home.change, "server")).bind_waiting()
    turns = Turns()
    source = parts.adapter_source or adapters.load
    transports = [launch.transport(parts.guards, writer, turns, source, parts.tiers) for launch in launches]

    def heads() -> list[Head]:
        return [writer.head, *(head for transport in transports for head in transport.heads()[1:])]

    def wake_server() -> None:
        loop.call_soon_threadsafe(auditor.sign_soon)

    panel = Panel(settings.witnesses, ask=ask_witnesses)
    inquiry = dataclasses.replace(inquiry_into(home, "server"), may_be_live=True, wake_server=wake_server, panel=panel)
    checkpoints = home.checkpoint_writer(writer.head.chain)
    auditor = parts.auditor(inquiry, heads, checkpoints, parts.catch_up or inquiry.replay_round)
    models = [launch.served(transport, launches) for launch, transport in zip(launches, transports, strict=True)]
    controls = Controls(parts.database, [model.switch for model in models], adapters)
    meter = Meter(controls.limits)
    remote_usage = RemoteUsage(parts.database, meter, writer.head.chain)
    remote_usage.restore()
    metrics = Metrics(parts.telemetry.meter, parts.telemetry.tenants, controls.may_name)
    rechecks = Rechecks(writer, parts.database, controls, metrics)
    tree = TreeKeeper(parts.database, digests, log_key)
    witnessing = Witnessing(settings.witnesses_to_serve_with(), home, log_key, tree)
    served = ServedModels(models, controls)
    audit = LiveAudit(writer, auditor, inquiry, home.keys.signer, digests, tree, log_key, witnessing)
    service = Service(
        models=served,
        intake=Intake(served, controls, audit),
        controls=controls,
        meter=meter,
        budgets=CpuBudgets(requests_of_one_caller),
        audit=audit,
        delivery=Delivery(writer, parts.delivery, UsageTally(writer), StreamPacer()),
        rechecks=rechecks,
        tracer=parts.telemetry.tracer,
        metrics=metrics,
        client_seconds=settings.client_timeout_seconds,
    )
    enforcement = Enforcement(controls, served, meter, metrics)
    clock = ClockWatch(parts.database, controls, writer.head.chain)
    # Before anything is served: a leak just before a crash must trip the switch, and checkpoints must be writable.
    auditor.judge()
    auditor.sign()
    tree.grow()
    running_parts = writer, auditor, tree, witnessing, rechecks, service.intake.refusals, remote_usage, clock, adapters
    async with witnessing.connected():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part.run()) for part in running_parts]
            tasks += [group.create_task(transport.run()) for transport in transports]
            tasks.append(group.create_task(controls.run(enforcement.enforce, auditor.sign_soon)))
            await controls.reloaded()
            yield service
            for model in models:
                model.engine.interrupt("shutting_down", "the server stopped")  # this ends the rechecks too
            service.intake.refusals.flush()
            await clock.look()
            flushed = await _flush(transports, writer)
            for task in tasks:
                task.cancel()
        if flushed:
            auditor.judge()
            with control.change(parts.database, "server") as change:
                change.close_chain(writer.head)
            tree.grow(even_if_early=True)
            auditor.sign()
            auditor.keep_restrictions()
            await witnessing.offer_last_leaf()


def _open_log(parts: Parts, home: Home, launches: Sequence[Launch], log_key: NoteKey) -> LogWriter:
    instance, digests = home.instance(), home.keys.digests()
    with control.change(parts.database, "server") as change:
        for chain in fence_dead_chains(change, instance, and_workers=not parts.settings.ray):
            log.warning("Boot %d did not shut down. Its pages and unfinished requests are logged as lost.", chain)
        opened = opening(launches, instance=instance, digests=digests.instance())
        witnesses = tuple(witness.logged() for witness in parts.settings.witnesses)
        head = change.open_chain(replace(opened, log_key=str(log_key.verifier), witnesses=witnesses))
    parts.database.fold()  # so that even a careless copy of the file alone shows that a chain is open
    return LogWriter(parts.database, head)


async def _flush(transports: Sequence[Transport], writer: LogWriter) -> bool:
    try:
        async with asyncio.timeout(_WIND_DOWN_SECONDS):
            await asyncio.gather(*(transport.wind_down() for transport in transports))
            await writer.durable(writer.last_seq)
    except TimeoutError:
        log.error("The audit log could not be closed. Nothing unlogged was delivered, and the next start closes it.")
        return False
    return True
