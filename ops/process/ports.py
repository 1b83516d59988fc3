"""Listening sockets, and TLS for them."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import NoReturn, cast

from aiohttp import web

from tenure.ops.process.connections import Connections
from tenure.ops.settings import BadSettings, Settings

log = logging.getLogger(__name__)

_BACKLOG = 4096


def listen(address: str, port: int, flags: str) -> socket.socket:
    try:
        return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    except OSError as error:
        raise BadSettings(
            f"Cannot listen on {address} port {port}: {error.strerror}. Choose another {flags}."
        ) from error


@asynccontextmanager
async def site(
    app: web.Application,
    listener: socket.socket,
    tls: ssl.SSLContext | None,
    idle_seconds: float,
    most_connections: Callable[[], int],
) -> AsyncIterator[None]:
    connections = Connections(most_connections)
    connections.watch(app)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    server = cast("web.Server", runner.server)
    listener.listen(_BACKLOG)
    try:
        async with asyncio.TaskGroup() as group:
            accepting = group.create_task(connections.accept(listener, server, tls, idle_seconds))
            yield
            accepting.cancel()
    finally:
        listener.close()
        await runner.cleanup()


def url_of(listener: socket.socket, tls: ssl.SSLContext | None) -> str:
    bound, port, *_ = listener.getsockname()
    address, scheme = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, bound), "https" if tls else "http"
    return f"{scheme}://[{address}]:{port}" if ":" in address else f"{scheme}://{address}:{port}"


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not (settings.tls_cert or settings.tls_key):
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)  # TLS 1.2 or later
    _load(context, settings)
    return context


def renew(context: ssl.SSLContext | None, settings: Settings) -> None:
    """Reloads the TLS certificate for new connections. If the files are invalid, the old certificate stays in use."""
    if not context:
        return
    try:
        tls_context(settings)  # try a scratch context first, since a failed load would corrupt the live one
        _load(context, settings)
    except BadSettings as error:
        log.error("The certificate was not renewed. %s", error)
    else:
        log.info("Loaded the certificate in %s again.", settings.tls_cert)


def _load(context: ssl.SSLContext, settings: Settings) -> None:
    certificate, key = settings.tls_cert, settings.tls_key
    if not certificate:
        raise BadSettings(f"--tls-key is {key}, but there is no --tls-cert. Give both, or neither.")
    for name, path in (("--tls-cert", certificate), ("--tls-key", key or certificate)):
        try:
            path.read_bytes()
        except OSError as error:
            raise BadSettings(f"{name} is {path}, which cannot be read: {error.strerror}. Name a PEM file.") from error

    def no_passphrase() -> NoReturn:
        raise BadSettings(f"--tls-key is {key or certificate}, which has a passphrase. Remove it with `openssl pkey`.")

    try:
        context.load_cert_chain(certificate, key, no_passphrase)
    except ssl.SSLError as error:
        raise BadSettings(
            f"--tls-cert is {certificate} and --tls-key is {key or 'not given'}, which are not a certificate and its "
            "own private key. Both must be PEM, with the server's certificate first in its file."
        ) from error
