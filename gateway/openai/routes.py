"""OpenAI's routes: each translates its body into one Generation, and the pieces back."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from tenure.gateway.auth import CALLER
from tenure.gateway.body import read_body
from tenure.gateway.errors import as_api_error
from tenure.gateway.exchange import Exchange, Generation
from tenure.gateway.headers import REQUEST_ID
from tenure.gateway.openai.replies import ChatReply, CompletionReply, Reply
from tenure.gateway.openai.requests import ChatRequest, Common, CompletionRequest
from tenure.gateway.outlet import Outlet
from tenure.gateway.service import SERVICE, Service

routes = web.RouteTableDef()

Wire = TypeVar("Wire", bound=Common)

_INLINE_CHARACTERS = 1000  # more than this is worth a thread
_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@routes.get("/v1/models")
async def models(request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [_model(request.app[SERVICE])]})


@routes.get("/v1/models/{name:.+}")
async def model(request: web.Request) -> web.Response:
    request.app[SERVICE].require_model(request.match_info["name"])
    return web.json_response(_model(request.app[SERVICE]))


@routes.post("/v1/chat/completions")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    async def encode(body: ChatRequest) -> list[int]:
        messages = [message.for_template() for message in body.messages]
        size = sum(len(message.content) + 20 for message in body.messages)
        return await _tokenise(size, partial(request.app[SERVICE].template.encode, messages))

    return await _generate(request, "chat", ChatRequest, encode, ChatReply)


@routes.post("/v1/completions")
async def completions(request: web.Request) -> web.StreamResponse:
    async def encode(body: CompletionRequest) -> list[int]:
        if isinstance(body.prompt, list):
            return body.prompt
        return await _tokenise(
            len(body.prompt), partial(request.app[SERVICE].vocabulary.encode, body.prompt, add_special=True)
        )

    return await _generate(request, "text_completion", CompletionRequest, encode, CompletionReply)


def _model(service: Service) -> dict[str, Any]:
    return {
        "id": service.model,
        "object": "model",
        "created": service.started // 1000,
        "owned_by": "tenure",
        "max_model_len": service.engine.window,
    }


async def _tokenise(characters: int, encode: Callable[[], list[int]]) -> list[int]:
    return encode() if characters <= _INLINE_CHARACTERS else await asyncio.to_thread(encode)


async def _generate(
    request: web.Request,
    operation: str,
    wire: type[Wire],
    encode: Callable[[Wire], Awaitable[list[int]]],
    reply_type: type[Reply],
) -> web.StreamResponse:
    service = request.app[SERVICE]
    outlet = Outlet(request, service.write_seconds)
    try:
        with Exchange(service, request[CALLER], operation, request.headers) as exchange:
            request[REQUEST_ID] = exchange.id
            exchange.check_open()
            body = await read_body(request, wire)
            service.require_model(body.model)
            prompt = await encode(body)
            await exchange.admit(
                Generation(prompt, body.output_limit, body.sampling(), body.stop, body.user, body.cache_salt)
            )
            reply = reply_type(service, exchange, body.alternatives is not None)
            if body.stream:
                await _stream(outlet, exchange, reply, body.stream_options.include_usage)
            else:
                await outlet.send_whole(_dumps(reply.whole(await exchange.whole())).encode())
    except ConnectionError:
        pass  # the client has gone
    except Exception as error:
        if not outlet.response.prepared:
            raise
        with suppress(ConnectionError):  # a stream that just ended would pass for a success
            await outlet.send_event(_frame(as_api_error(error).body()), last=True)
    return outlet.response


async def _stream(outlet: Outlet, exchange: Exchange, reply: Reply, include_usage: bool) -> None:
    """Headers wait for the first token, so a request that fails before it gets a real error status."""
    async for piece in exchange.stream():
        if not (chunk := reply.chunk(piece, first=not outlet.response.prepared)):
            continue
        frames = _frame(chunk)
        if piece.finish:
            frames += (_frame(reply.usage_chunk()) if include_usage else b"") + b"data: [DONE]\n\n"
        await outlet.send_event(frames, last=bool(piece.finish))


def _frame(data: dict[str, Any]) -> bytes:
    return f"data: {_dumps(data)}\n\n".encode()
