"""The one way from a route to the engine and back. A protocol supplies only the translation."""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from aiohttp import web

from tenure.gateway.auth import CALLER
from tenure.gateway.body import read_body
from tenure.gateway.chat.fields import Generating
from tenure.gateway.choice import Piece
from tenure.gateway.errors import ApiError, as_api_error
from tenure.gateway.exchange import Exchange, Generation
from tenure.gateway.headers import REQUEST_ID
from tenure.gateway.outlet import Outlet
from tenure.gateway.service import SERVICE, Service

Json = dict[str, Any]
Wire = TypeVar("Wire", bound=Generating)

_INLINE_TOKENS = 500  # more than this is worth a thread
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Reply(Protocol):
    def whole(self, pieces: Sequence[Piece]) -> Json:
        """Given each choice's output, joined."""

    def frames(self, piece: Piece, *, last: bool) -> bytes: ...

    def error_frame(self, error: ApiError) -> bytes: ...


async def answer(
    request: web.Request,
    operation: str,
    wire: type[Wire],
    translate: Callable[[Service, Exchange, Wire], Awaitable[tuple[Generation, Reply]]],
) -> web.StreamResponse:
    service = request.app[SERVICE]
    outlet = Outlet(request, service.client_seconds)
    try:
        with Exchange(service, request[CALLER], operation, request.headers) as exchange:
            request[REQUEST_ID] = exchange.id
            exchange.open()
            body = await read_body(request, wire, exchange.tenant)
            service.require_model(body.model)
            generation, reply = await translate(service, exchange, body)
            await exchange.admit(generation)
            if not body.stream:
                await outlet.send_whole(await _rendered(service, exchange, reply))
                return outlet.response

            # Headers wait for the first token, so a request that fails before it gets a real error status.
            async for burst in exchange.stream():
                last = not exchange.unfinished
                if frames := b"".join([reply.frames(piece, last=last and piece is burst[-1]) for piece in burst]):
                    await outlet.send_event(frames, last=last)
    except ConnectionError:
        pass  # the client has gone
    except Exception as error:
        if not outlet.response.prepared:
            raise
        with suppress(ConnectionError):  # a stream that just ended would pass for a success
            await outlet.send_event(reply.error_frame(as_api_error(error)), last=True)
    return outlet.response


async def _rendered(service: Service, exchange: Exchange, reply: Reply) -> bytes:
    pieces = await exchange.whole()

    def render() -> bytes:
        return _dumps(reply.whole(pieces)).encode()

    small = sum(len(piece.samples) + len(piece.scores) for piece in pieces) <= _INLINE_TOKENS
    return render() if small else await service.threads.run(exchange.tenant, render)


def frame(data: Json) -> bytes:
    return f"data: {_dumps(data)}\n\n".encode()


def named_frame(data: Json) -> bytes:
    return f"event: {data['type']}\n".encode() + frame(data)
