"""The list of models, with the fields that OpenAI's clients need and those that Anthropic's do."""

from typing import Any

from aiohttp import web

from tenure.engine.audit.times.clock import iso
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.generation.service import MODELS
from tenure.gateway.http.auth import CALLER

routes = web.RouteTableDef()


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    """The models that are served. `max_model_len` is the context window."""
    models = request.app[MODELS].of(request[CALLER].tenant)
    names: list[str | None] = [model.name for model in models] or [None]
    paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return web.json_response({"object": "list", "data": list(map(_described, models)), **paging})


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    """The model, by its name or an alias."""
    model = request.app[MODELS].find(request.match_info["name"], request[CALLER].tenant)
    return web.json_response(_described(model))


def _described(model: ServedModel) -> dict[str, Any]:
    openai: dict[str, Any] = {"object": "model", "created": model.started // 1000, "owned_by": "tenure"}
    openai |= {"task": model.task} | ({"dimensions": model.dimensions} if model.task == "embed" else {})
    anthropic = {"type": "model", "display_name": model.name, "created_at": iso(model.started), "lifecycle": "active"}
    return {"id": model.name, "aliases": model.aliases, "max_model_len": model.engine.window, **openai, **anthropic}
