"""OpenAI's routes."""

from aiohttp import web

from tenure.gateway.protocols.answering import Route, answer
from tenure.gateway.protocols.framing import CHUNKS, RESPONSE_EVENTS
from tenure.gateway.protocols.openai import chat, completions, embeddings, responses
from tenure.gateway.protocols.openapi import takes

routes = web.RouteTableDef()

CHAT = Route("/v1/chat/completions", "chat", chat.ChatRequest, chat.translate, CHUNKS)
COMPLETIONS = Route("/v1/completions", "text_completion", completions.CompletionRequest, completions.translate, CHUNKS)
RESPONSES = Route("/v1/responses", "chat", responses.ResponseRequest, responses.translate, RESPONSE_EVENTS)
EMBEDDINGS = Route("/v1/embeddings", "embeddings", embeddings.EmbeddingRequest, embeddings.translate, CHUNKS, "embed")


@routes.post(CHAT.path)
@takes(chat.ChatRequest, "id", "object", "created", "model", "choices", "usage")
async def chat_completions(request: web.Request) -> web.StreamResponse:
    """The next turn of a conversation, in OpenAI's protocol."""
    return await answer(request, CHAT)


@routes.post(COMPLETIONS.path)
@takes(completions.CompletionRequest, "id", "object", "created", "model", "choices", "usage")
async def text_completions(request: web.Request) -> web.StreamResponse:
    """Continues, or scores, prompts of text or token ids."""
    return await answer(request, COMPLETIONS)


@routes.post(RESPONSES.path)
@takes(responses.ResponseRequest, "id", "object", "created_at", "model", "status", "output", "usage")
async def create_response(request: web.Request) -> web.StreamResponse:
    """The next turn of a conversation, in OpenAI's Responses protocol. Nothing is stored."""
    return await answer(request, RESPONSES)


@routes.post(EMBEDDINGS.path)
@takes(embeddings.EmbeddingRequest, "id", "object", "model", "data", "usage")
async def create_embeddings(request: web.Request) -> web.StreamResponse:
    """A vector for each text, or each list of token ids."""
    return await answer(request, EMBEDDINGS)
