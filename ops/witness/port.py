"""A witness's port. One prefix serves both submissions and monitors."""

import asyncio
import logging
import signal
import socket
from contextlib import AbstractAsyncContextManager
from functools import partial
from http import HTTPStatus

from aiohttp import web

from tenure.gateway.threads import ThreadLimit
from tenure.ops.file_limit import tenant_connections
from tenure.ops.process.ports import site, url_of
from tenure.ops.witness.cosigner import Cosigner, NotCosigned

log = logging.getLogger(__name__)

_MOST_BYTES = 128 << 10
_CLIENT_SECONDS = 30


def witness_site(cosigner: Cosigner, listener: socket.socket) -> AbstractAsyncContextManager[None]:
    threads = ThreadLimit(2)

    async def add_checkpoint(request: web.Request) -> web.Response:
        if "content-encoding" in request.headers:
            return _answer(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send the body as it is, with no Content-Encoding.")
        try:
            async with asyncio.timeout(_CLIENT_SECONDS):
                body = await request.read()
            return web.Response(text=await threads.run(partial(cosigner.add_checkpoint, body)))
        except NotCosigned as refusal:
            if refusal.status is HTTPStatus.CONFLICT:
                return web.Response(
                    status=refusal.status, body=f"{refusal}\n".encode(), content_type="text/x.tlog.size"
                )
            return _answer(refusal.status, str(refusal))
        except TimeoutError:
            return _answer(HTTPStatus.REQUEST_TIMEOUT, f"The body did not arrive within {_CLIENT_SECONDS} s.")
        except OSError as error:
            log.error("A checkpoint cannot be stored, so it is not cosigned: %s", error)
            return _answer(HTTPStatus.SERVICE_UNAVAILABLE, "This witness cannot store the checkpoint.")

    async def get_checkpoint(request: web.Request) -> web.Response:
        if checkpoint := cosigner.checkpoints.get(request.match_info["origin_hash"]):
            return web.Response(text=checkpoint)
        return _answer(HTTPStatus.NOT_FOUND, "This witness has cosigned no checkpoint of that log.")

    app = web.Application(client_max_size=_MOST_BYTES)
    app.add_routes([web.post("/add-checkpoint", add_checkpoint), web.get("/{origin_hash}/checkpoint", get_checkpoint)])
    return site(app, listener, None, _CLIENT_SECONDS, tenant_connections)


async def witness_until_signalled(cosigner: Cosigner, listener: socket.socket, verifier_key: str) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with witness_site(cosigner, listener):
        url = url_of(listener, None)
        print(f"The witness is ready at {url}\nA log names it with --witness {verifier_key}@{url}", flush=True)
        await stop.wait()


def _answer(status: HTTPStatus, sentence: str) -> web.Response:
    return web.Response(status=status, text=f"{sentence}\n")
