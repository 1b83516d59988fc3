"""The server as a process: its lock, ports and signals."""

import asyncio
import gc
import logging
import signal
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext

import uvloop

from tenure.engine.assembly import ModelRuntime
from tenure.engine.audit.custody import prepare_to_serve
from tenure.engine.audit.writing import Database
from tenure.gateway.text import openai_tokens
from tenure.gateway.watchdog.canaries import Canaries
from tenure.ops import host
from tenure.ops.file_limit import raise_file_limit
from tenure.ops.loading.boot import Loaded
from tenure.ops.loading.offload import opened_tiers, require_a_cache_to_offload
from tenure.ops.loading.remote import Remote
from tenure.ops.process import banner, ports
from tenure.ops.process.listening import listening
from tenure.ops.process.retention import keep_log_short
from tenure.ops.serving.replayer import Replayer
from tenure.ops.serving.server import Parts, running
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.settings.sources import stray_variables
from tenure.ops.storage.data_dir import home_of, located
from tenure.ops.storage.opening import open_database, server_lock
from tenure.ops.telemetry import export, logs

log = logging.getLogger(__name__)

# A context manager that loads the models, or joins a cluster that has them, and stays open while the server runs.
Loader = Callable[[Settings, Database], AbstractContextManager[Sequence[Loaded[ModelRuntime | Remote]]]]


def load_here(settings: Settings, database: Database) -> AbstractContextManager[list[Loaded[ModelRuntime]]]:
    from tenure.ops.loading.models import load_all  # imports torch, which a cluster's gateway does not need

    return nullcontext(load_all(settings))


def serve_until_signalled(settings: Settings, load: Loader, quickstart: bool = False) -> None:
    models = settings.each_model().values()
    if not settings.ray and any(max(own.prefill_workers or 1, own.decode_workers or 1) > 1 for own in models):
        raise BadSettings("More than one worker of a kind needs --ray. `--ray local` runs them on this machine.")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # ignored until _serve makes it reload the TLS certificate
    gc.disable()  # loading makes little garbage, yet collection would take a fifth of the loading time
    raise_file_limit()
    with ExitStack() as stack:
        stack.enter_context(logs.server_log(settings))
        for warning in stray_variables():
            log.warning(warning)
        # Steps that can fail quickly come before loading the model, which may need a long download.
        tls = ports.tls_context(settings)
        require_a_cache_to_offload(settings)
        settings.witnesses_to_serve_with()
        observers = stack.enter_context(export.from_environment())
        stack.enter_context(server_lock(settings, shared=settings.shares_cluster))
        database = stack.enter_context(open_database(settings, create=True))
        settings = located(settings, database)
        prepare_to_serve(home_of(settings, database))
        with ExitStack() as trial:  # check the ports, then close them so clients do not hang during loading
            _open_ports(settings, trial)

        replayer = stack.enter_context(closing(Replayer(settings)))  # its process starts while the model loads
        log.info("Loading %s", ", ".join(own.model for own in models))
        loaded = stack.enter_context(load(settings, database))
        here = [one.runtime for one in loaded if isinstance(one.runtime, ModelRuntime)]  # a cluster's workers are not
        tiers = stack.enter_context(opened_tiers(settings, here)) if here else []
        parts = Parts(settings, loaded, database, observers, catch_up=replayer.catch_up, tiers=tiers)
        host.settle()
        uvloop.run(_serve(parts, *_open_ports(settings, stack), tls, quickstart))


async def _serve(
    parts: Parts, tenants: socket.socket, admins: socket.socket, tls: ssl.SSLContext | None, quickstart: bool
) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    loop.add_signal_handler(signal.SIGHUP, ports.renew, tls, parts.settings)
    async with running(parts) as service:
        canaries = [Canaries(service, model) for model in service.models]
        for model, own in zip(service.models, canaries, strict=True):
            if model.task == "generate":
                model.prompter.grammars.warm_up()
            elif model.task == "embed":
                openai_tokens.tokenizer()
            await asyncio.create_task(own.round())  # in its own task, so later log lines do not carry its ids
        async with listening(parts, service, tenants, admins, tls), asyncio.TaskGroup() as group:
            watching = [group.create_task(own.run()) for own in canaries]
            watching.append(group.create_task(keep_log_short(parts.settings)))
            banner.show(parts, service, ports.url_of(tenants, tls), ports.url_of(admins, tls), quickstart)
            await stop.wait()
            for task in watching:
                task.cancel()
            log.info("Shutting down, with %d requests to finish.", service.intake.in_flight)


def _open_ports(settings: Settings, stack: ExitStack) -> tuple[socket.socket, socket.socket]:
    return (
        stack.enter_context(ports.listen(settings.host, settings.port, "--host or --port")),
        stack.enter_context(ports.listen(settings.admin_host, settings.admin_port, "--admin-host or --admin-port")),
    )
