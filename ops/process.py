"""The server as a process: its lock, ports and signals."""

import asyncio
import gc
import logging
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack

import uvloop

from tenure.gateway.canaries import Canaries
from tenure.ops import banner, host
from tenure.ops.data_dir import DataDir
from tenure.ops.server import Loaded, Parts, listening, running
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.telemetry import tracer_provider

log = logging.getLogger(__name__)


def serve_until_signalled(settings: Settings, load: Callable[[Settings], Loaded], quickstart: bool = False) -> None:
    data_dir = DataDir(settings)
    # aiohttp logs a malformed request with its bytes, which may be a prompt or a key (A5). The client gets a 400.
    logging.getLogger("aiohttp.server").addFilter(lambda record: not record.exc_info)
    with ExitStack() as stack:
        # What can fail quickly comes before the model, which may take a while to download.
        stack.enter_context(data_dir.serving())
        database = stack.enter_context(data_dir.database(create=True))
        with ExitStack() as trial:  # until the server is ready, a client should be refused and not left hanging
            _open_ports(settings, trial)
        tracing = tracer_provider()
        stack.callback(tracing.shutdown)

        log.info("Loading %s", settings.model)
        parts = Parts(settings, load(settings), database, tracing)
        host.keep_freed_memory()
        gc.freeze()  # or each full collection would walk all of torch, in the middle of everyone's stream
        uvloop.run(_serve(parts, *_open_ports(settings, stack), quickstart))


async def _serve(parts: Parts, tenants: socket.socket, admins: socket.socket, quickstart: bool) -> None:
    stop, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    async with running(parts) as service:
        service.grammars.warm_up()
        canaries = Canaries(service, parts.loaded.backing.fingerprint)
        await canaries.round()
        async with listening(service, tenants, admins, parts.settings.drain_seconds), asyncio.TaskGroup() as group:
            watching = group.create_task(canaries.run())
            banner.show(parts, service, _url(tenants), _url(admins), quickstart)
            await stop.wait()
            watching.cancel()
            log.info("Shutting down, with %d requests to finish.", service.in_flight)


def _open_ports(settings: Settings, stack: ExitStack) -> tuple[socket.socket, socket.socket]:
    return (
        stack.enter_context(_listen(settings.host, settings.port, "--host or --port")),
        stack.enter_context(_listen(settings.admin_host, settings.admin_port, "--admin-host or --admin-port")),
    )


def _listen(address: str, port: int, flags: str) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise BadSettings(
            f"Cannot listen on {address} port {port}: {error.strerror}. Choose another {flags}."
        ) from error


def _url(listener: socket.socket) -> str:
    bound, port, *_ = listener.getsockname()
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound)
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
