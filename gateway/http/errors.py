"""Turns any failure of a route into a JSON response."""

from aiohttp import web
from aiohttp.typedefs import Handler

from tenure.gateway.errors import ApiError, as_api_error
from tenure.gateway.http.auth import CALLER

_BASE_URLS = "The base URL is http://HOST:PORT/v1 for an OpenAI client, and http://HOST:PORT for an Anthropic client."
_OTHER_NAMES = {
    "/v1/embeddings": {"embeddings", "embedding", "embed", "pooling"},
    "/v1/rerank": {"rerank", "reranking", "score"},
}
# The routes that other servers have for other kinds of model. A client that calls one has the right base URL.
_OTHER_MODELS = {"a classifying": {"classify", "moderations"}, "a speech": {"audio"}, "an image": {"images"}}


@web.middleware
async def render_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as refusal:  # from the router
        allowed = {name: value for name, value in refusal.headers.items() if name == "Allow"}
        message = f"{refusal.reason}: {request.method} {request.raw_path[:200]}"
        message += f". {_advice(request.path)}" if refusal.status == 404 and CALLER in request else ""
        error = ApiError(refusal.status, refusal.reason.lower().replace(" ", "_"), message, headers=allowed)
    except Exception as failure:
        error = as_api_error(failure)
    return error_response(request, error)


def _advice(path: str) -> str:
    for route, names in _OTHER_NAMES.items():
        if names.intersection(path.split("/")):
            return f"This server does that at {route}."
    for kind, names in _OTHER_MODELS.items():
        if names.intersection(path.split("/")):
            return f"That route needs {kind} model, and Tenure serves only chat, embedding and reranking models."
    return _BASE_URLS


def error_response(request: web.Request, error: ApiError) -> web.Response:
    body = error.anthropic_body() if "/messages" in request.path else error.body()
    response = web.json_response(body, status=error.status, headers=error.headers)
    if error.status == 408:
        response.force_close()
    return response
