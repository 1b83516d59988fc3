"""Anthropic's routes, and their replies."""

import json
from collections.abc import Sequence

from aiohttp import web

from tenure.gateway.chat.parsing.prose import OutputPart
from tenure.gateway.chat.parsing.style import Style
from tenure.gateway.generation.choice import Delta
from tenure.gateway.generation.exchange import Exchange
from tenure.gateway.generation.request import Generation
from tenure.gateway.http.body import read_body
from tenure.gateway.http.cpu_budget import BUDGET
from tenure.gateway.protocols.answering import ApiReply, Json, Route, answer
from tenure.gateway.protocols.anthropic.requests import MessagesRequest
from tenure.gateway.protocols.fields import most_tokens
from tenure.gateway.protocols.framing import MESSAGE_EVENTS
from tenure.gateway.protocols.models import model_named
from tenure.gateway.protocols.openapi import takes
from tenure.gateway.protocols.parts import Blocks, Change

routes = web.RouteTableDef()

_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


async def _translate(exchange: Exchange, body: MessagesRequest) -> tuple[Generation, ApiReply]:
    prompt, sampling, style = await exchange.prepare(body.conversation(), body.sampling())
    limit = most_tokens(body.max_tokens)
    user = body.metadata.user_id
    generation = Generation([prompt], limit, sampling, body.stop_sequences, user, body.cache_salt, style=style)
    return generation, MessageReply(exchange, style, limit, streamed=body.stream)


MESSAGES = Route("/v1/messages", "chat", MessagesRequest, _translate, MESSAGE_EVENTS)


@routes.post(MESSAGES.path)
@takes(MessagesRequest, "id", "type", "role", "model", "content", "stop_reason", "usage")
async def create_message(request: web.Request) -> web.StreamResponse:
    """The next turn of a conversation, in Anthropic's protocol."""
    return await answer(request, MESSAGES)


@routes.post("/v1/messages/count_tokens")
@takes(MessagesRequest, "input_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    """The length of the prompt that /v1/messages would make of this."""
    body = await read_body(request, MessagesRequest)
    model = await model_named(request, body.model)
    prepared = await model.prepare(request[BUDGET], body.conversation(), body.sampling())
    return web.json_response({"input_tokens": len(prepared.prompt)})


class MessageReply:
    def __init__(self, exchange: Exchange, style: Style, max_tokens: int | None, *, streamed: bool) -> None:
        self._exchange = exchange
        self._max_tokens = max_tokens
        self._blocks = Blocks(style, style.tools if streamed else ())
        self._fixed = {"id": exchange.id, "type": "message", "role": "assistant", "model": exchange.model.reply_name}
        self._begun = False

    def whole(self, deltas: Sequence[Delta]) -> Json:
        content = [_block(part) for action, _, part in self._blocks.add(deltas[0]) if action == "close"]
        return {**self._fixed, "content": content, **self._ending(deltas[0]), "usage": self._usage()}

    def events(self, delta: Delta, *, last: bool) -> list[Json]:
        events: list[Json] = []
        if not self._begun:
            self._begun = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            events.append({"type": "message_start", "message": {**self._fixed, **empty, "usage": self._usage()}})
        events += map(_event, self._blocks.add(delta))
        if last:
            events.append({"type": "message_delta", "delta": self._ending(delta), "usage": self._usage()})
            events.append({"type": "message_stop"})
        return events

    def _ending(self, delta: Delta) -> Json:
        reader = self._blocks.reader
        natural = "tool_use" if reader.has_called else "stop_sequence" if delta.stop else "end_turn"
        prompt, output = self._exchange.choices.prompt_tokens, self._exchange.choices.generated_tokens
        is_full = prompt + output >= self._exchange.window and output != self._max_tokens
        cut = "model_context_window_exceeded" if is_full else "max_tokens"
        return {"stop_reason": natural if reader.finish(delta) == "stop" else cut, "stop_sequence": delta.stop}

    def _usage(self) -> Json:
        """In Anthropic's API, `input_tokens` does not include cached tokens."""
        choices = self._exchange.choices
        return {
            "input_tokens": choices.prompt_tokens - choices.cached_tokens,
            "output_tokens": choices.generated_tokens,
            "cache_read_input_tokens": choices.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens_details": {"thinking_tokens": choices.thinking_tokens},
        }


def _block(part: OutputPart) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.text or "{}")}
    if part.kind == "thinking":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


def _event(change: Change) -> Json:
    action, index, part = change
    if action == "open":
        return {"type": "content_block_start", "index": index, "content_block": _block(part)}
    if action == "close":
        return {"type": "content_block_stop", "index": index}
    kind, field = _DELTAS[part.kind]
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, field: part.text}}
