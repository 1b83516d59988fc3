"""Accepts connections, but never more than the port's share of the file descriptors."""

import asyncio
import json
import socket
import ssl
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, cast

from aiohttp import web
from aiohttp.typedefs import Handler

from tenure.gateway.errors import ApiError, unavailable
from tenure.gateway.http.errors import error_response

_GRACE_SECONDS = 0.1  # for a new connection to send its request, before it may be closed to make room


class Connections:
    """One port's connections. At the limit, the connection that has been idle longest is closed to make room.

    An eighth of the limit is never used for requests, so that a client can always connect and be told the port is full.
    """

    def __init__(self, most: Callable[[], int]) -> None:
        self._most = most
        self._busy = 0
        self._idle = OrderedDict["_Connection", float]()  # when each became idle, oldest first

    async def accept(
        self, listener: socket.socket, server: web.Server, tls: ssl.SSLContext | None, idle_seconds: float
    ) -> None:
        """Runs until it is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        async with asyncio.TaskGroup() as handshakes:
            while True:
                try:
                    accepted, _ = await loop.sock_accept(listener)
                except OSError:  # the client has gone already, or the whole system is short of descriptors
                    await asyncio.sleep(0.01)
                    continue
                connection = _Connection(server, self._idle, loop=loop, keepalive_timeout=idle_seconds, access_log=None)
                connection.opening = handshakes.create_task(connection.open(accepted, tls))
                self._idle[connection] = time.monotonic()
                await asyncio.sleep(0)  # so that a flood of connections cannot starve the event loop
                await self._make_room()

    def watch(self, app: web.Application) -> None:
        @web.middleware
        async def mark_busy(request: web.Request, handler: Handler) -> web.StreamResponse:
            if self._busy >= self._most() * 7 // 8:
                response = error_response(request, self._refusal())
                response.force_close()
                return response
            connection = cast("_Connection", request.protocol)
            self._idle.pop(connection, None)
            self._busy += 1
            try:
                return await _handle(request, handler)
            finally:
                self._busy -= 1
                if connection.transport:
                    self._idle[connection] = time.monotonic()

        app.middlewares.insert(0, mark_busy)

    async def _make_room(self) -> None:
        while self._idle and self._busy + len(self._idle) > self._most():
            connection, since = next(iter(self._idle.items()))
            if time.monotonic() - since < _GRACE_SECONDS:
                await asyncio.sleep(0.01)
            else:
                del self._idle[connection]
                connection.refuse(self._refusal())

    def _refusal(self) -> ApiError:
        return unavailable("too_many_connections", f"This port has its limit of {self._most()} connections.")


async def _handle(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Closes the connection if a compressed body is left unread, since aiohttp could take seconds to drain it."""
    response = await handler(request)
    if "content-encoding" in request.headers and not request.content.is_eof():
        response.force_close()
        await response.prepare(request)
        await response.write_eof()
        request.protocol.force_close()
    return response


class _Connection(web.RequestHandler):
    opening: asyncio.Task[None]

    def __init__(self, server: web.Server, idle: OrderedDict["_Connection", float], **options: Any) -> None:
        super().__init__(server, **options)
        self._idle_connections = idle

    async def open(self, accepted: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, accepted, ssl=tls)
        except OSError:  # the TLS handshake failed
            accepted.close()
            self._idle_connections.pop(self, None)

    def refuse(self, error: ApiError) -> None:
        """Writes a 503 and closes the connection at once. A client in the middle of sending may still read it."""
        self.opening.cancel()
        if self.transport:
            body = json.dumps(error.body())
            headers = (
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\nretry-after: 1\r\nconnection: close"
            )
            self.transport.write(f"HTTP/1.1 503 Service Unavailable\r\n{headers}\r\n\r\n{body}".encode())
            self.transport.abort()

    def handle_error(
        self, request: web.BaseRequest, status: int = 500, exc: BaseException | None = None, message: str | None = None
    ) -> web.StreamResponse:
        """aiohttp would answer bad HTTP in plain text, and log the bad line, which may hold a key or a prompt."""
        if status != 400:
            super().handle_error(request, status, exc, message)
        cause = (message or "").partition("\n")[0].rstrip(":.")[:200]
        problem = ApiError(400, "invalid_http", f"This is not a request that can be read: {cause}.")
        error = problem if status == 400 else ApiError(status, "internal_error", "The server had an error.")
        response = web.json_response(error.body(), status=status)
        response.force_close()
        return response

    def connection_lost(self, error: BaseException | None) -> None:
        self._idle_connections.pop(self, None)
        super().connection_lost(error)
