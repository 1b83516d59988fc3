"""Writes a response with its headers, keeps a silent stream alive, and drops a client that has stopped reading."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

from aiohttp import web

_EVENT_STREAM = {"content-type": "text/event-stream; charset=utf-8", "x-accel-buffering": "no"}

REQUEST_ID = web.RequestKey("request_id", str)


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    """For every response. The request id is always the one that the server minted (G7), and never a client's."""
    response.headers["server"] = "tenure"
    response.headers["x-content-type-options"] = "nosniff"
    if REQUEST_ID in request:
        response.headers["x-request-id"] = response.headers["request-id"] = request[REQUEST_ID]


def large_json(document: dict[str, Any]) -> bytes:
    """Encodes in pieces. That is slower than json.dumps, but lets other threads take the GIL meanwhile."""
    return "".join(json.JSONEncoder(separators=(",", ":")).iterencode(document)).encode()


class ResponseWriter:
    def __init__(self, request: web.Request, timeout_seconds: float) -> None:
        self.response = web.StreamResponse(headers={"cache-control": "no-store"})
        self._request = request
        self._timeout = timeout_seconds
        self._last_sent = 0.0
        self._keeper: asyncio.Task[None] | None = None

    def keep_alive(self, frame: bytes, seconds: float) -> None:
        """Sends `frame` whenever nothing has been sent for `seconds`, until the last event or `stop_keeping_alive`."""
        self._last_sent = time.monotonic()
        self._keeper = asyncio.create_task(self._keep_alive(frame, seconds))

    def stop_keeping_alive(self) -> None:
        if self._keeper:
            self._keeper.cancel()

    async def send_whole(self, document: bytes) -> None:
        self.response.content_type, self.response.content_length = "application/json", len(document)
        await self._send(document, last=True)

    async def send_event(self, frames: bytes, *, last: bool) -> None:
        if not self.response.prepared:
            self.response.headers.update(_EVENT_STREAM)
        if last:
            self.stop_keeping_alive()
        self._last_sent = time.monotonic()
        await self._send(frames, last=last)

    async def _keep_alive(self, frame: bytes, seconds: float) -> None:
        with suppress(ConnectionError):  # the request's own task also learns that the client has gone
            while transport := self._request.transport:
                if (wait := self._last_sent + seconds - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                elif transport.get_write_buffer_size():  # a keep-alive would only wait behind what is still unsent
                    self._last_sent = time.monotonic()
                else:
                    await self.send_event(frame, last=False)

    async def _send(self, data: bytes, *, last: bool) -> None:
        if not self.response.prepared:
            await self.response.prepare(self._request)
        transport = self._request.transport
        if transport is None:
            raise ConnectionResetError
        if not (last or transport.get_write_buffer_size()):  # the usual case, which needs no timer
            await self.response.write(data)
            return
        try:
            async with asyncio.timeout(self._timeout):
                await (self.response.write_eof if last else self.response.write)(data)
        except TimeoutError as error:
            transport.abort()  # a close would wait for the buffer to drain
            raise ConnectionResetError from error
