"""The list of models, with the fields that OpenAI's clients need and those that Anthropic's do."""

from typing import Any

from aiohttp import web

from tenure.engine.audit.times.clock import iso
from tenure.gateway.generation.served_model import ServedModel
from tenure.gateway.generation.service import CONTROLS, MODELS
from tenure.gateway.http.auth import CALLER, TENANT_IDENTITY
from tenure.gateway.http.cpu_budget import BUDGET

routes = web.RouteTableDef()


@routes.get("/v1/models")
async def list_models(request: web.Request) -> web.Response:
    """The models that are served, and then the caller's adapters. `max_model_len` is the context window."""
    served, tenant = request.app[MODELS], request[CALLER].tenant
    await request.app[CONTROLS].refreshed()
    with request[BUDGET].uninterrupted():
        data = [_described(model, None) for model in served.listed_for(tenant)]
        data += [_described(base, name) for name, base in served.adapters_of(tenant).items()]
        names = [model["id"] for model in data] or [None]
        paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return web.json_response({"object": "list", "data": data, **paging})


@routes.get("/v1/models/{name:.+}")
async def get_model(request: web.Request) -> web.Response:
    """The model or the adapter, by its name or an alias."""
    model = await model_named(request, request.match_info["name"])
    return web.json_response(_described(model, model.adapter_name))


async def model_named(request: web.Request, name: str | None) -> ServedModel:
    return await request.app[MODELS].look_up(name, request[CALLER].tenant, request[TENANT_IDENTITY])


def _described(model: ServedModel, adapter_name: str | None) -> dict[str, Any]:
    """An adapter has its base model as `parent`. vLLM gives its folder as `root`, which a tenant has no use for."""
    name = adapter_name or model.name
    openai: dict[str, Any] = {"object": "model", "created": model.started // 1000, "owned_by": "tenure"}
    openai |= {"task": model.task} | ({"dimensions": model.dimensions} if model.task == "embed" else {})
    anthropic = {"type": "model", "display_name": name, "created_at": iso(model.started), "lifecycle": "active"}
    vllm = {"max_model_len": model.engine.window, "root": name, "parent": model.name if adapter_name else None}
    return {"id": name, "aliases": () if adapter_name else model.aliases, **vllm, **openai, **anthropic}
