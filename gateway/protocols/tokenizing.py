"""vLLM's /tokenize and /detokenize."""

from typing import Annotated, ClassVar, Self

from aiohttp import web
from pydantic import Field, model_validator

from tenure.engine.api import Sampling
from tenure.gateway.chat.conversation import MAX_MESSAGES
from tenure.gateway.errors import ApiError
from tenure.gateway.http.body import Body, read_body
from tenure.gateway.http.cpu_budget import BUDGET
from tenure.gateway.http.response_writer import large_json
from tenure.gateway.protocols.models import model_named
from tenure.gateway.protocols.openai.chat import ChatMessage, ChatRequest
from tenure.gateway.protocols.openapi import takes
from tenure.gateway.protocols.refused import allowing

routes = web.RouteTableDef()


class TokenizeRequest(ChatRequest):
    """Either a text, or the body of a chat completion, any of whose fields may bear on its prompt."""

    REFUSED: ClassVar = allowing("add_special_tokens", ChatRequest.REFUSED)

    prompt: str | None = None
    messages: list[ChatMessage] = Field(default_factory=list, max_length=MAX_MESSAGES, fail_fast=True)
    add_special_tokens: bool | None = Field(None, description="By default, true for `prompt` and false for `messages`.")
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is not None) == bool(self.messages):
            raise ValueError("give either `prompt` or `messages`, and not both")
        return self


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[Annotated[int, Field(strict=True)]] = Field(fail_fast=True)


@routes.post("/tokenize")
@takes(TokenizeRequest, "count", "max_model_len", "tokens", "token_strs")
async def tokenize(request: web.Request) -> web.Response:
    """The tokens that /v1/completions would make of `prompt`, or /v1/chat/completions of `messages`."""
    body, budget = await read_body(request, TokenizeRequest), request[BUDGET]
    model = await model_named(request, body.model)
    vocabulary = model.vocabulary
    if (text := body.prompt) is not None:
        model.require_chance_to_fit(len(text))
        tokens = await budget.run(lambda: vocabulary.encode(text, add_special=body.add_special_tokens is not False))
    else:
        tokens = (await model.prepare(budget, body.conversation(), Sampling())).prompt
        tokens = vocabulary.with_special(tokens) if body.add_special_tokens else tokens

    def respond() -> web.Response:
        pieces = list(map(vocabulary.piece, tokens)) if body.return_token_strs else None
        answer = {"count": len(tokens), "max_model_len": model.engine.window, "tokens": tokens, "token_strs": pieces}
        return web.Response(body=large_json(answer), content_type="application/json")

    return await budget.run(respond)


@routes.post("/detokenize")
@takes(DetokenizeRequest, "prompt")
async def detokenize(request: web.Request) -> web.Response:
    """The text of some tokens, with any control tokens written out."""
    body = await read_body(request, DetokenizeRequest)
    model = await model_named(request, body.model)
    vocabulary = model.vocabulary

    def respond() -> web.Response:
        known = range(len(vocabulary))
        if (place := next((place for place, token in enumerate(body.tokens) if token not in known), None)) is not None:
            message = f"tokens[{place}] is not a token of this model, whose ids are 0 to {known[-1]}."
            raise ApiError(400, "invalid_token_id", message, param="tokens")
        model.require_chance_to_fit(sum(len(vocabulary.spelling(token)) for token in body.tokens))
        answer = {"prompt": vocabulary.decode(body.tokens)}
        return web.Response(body=large_json(answer), content_type="application/json")

    return await request[BUDGET].run(respond)
