"""Builds /openapi.json from aiohttp's routes and the request bodies' pydantic models, so it cannot drift from them."""

import re
from collections.abc import Callable
from typing import Any

from aiohttp import web
from pydantic.json_schema import models_json_schema

from tenure import __version__
from tenure.gateway.chat.conversation import Json
from tenure.gateway.http.auth import H, marked
from tenure.gateway.http.base_urls import ALIAS
from tenure.gateway.http.body import Body

routes = web.RouteTableDef()

_KEYS = {"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "x-api-key"}}
_PREAMBLE: Json = {
    "openapi": "3.1.0",
    "info": {"title": "Tenure", "version": __version__},
    "security": [{name: []} for name in _KEYS],
}
_DETAIL = {"type": "object", "required": ["message", "type", "code"], "properties": {"message": {"type": "string"}}}
_ERROR = {"type": "object", "required": ["error"], "properties": {"error": _DETAIL}}
_FAILURES = {
    400: "The request is not valid, or does not fit. The message names the cause.",
    401: "The key is missing or not valid.",
    403: "The tenant is suspended.",
    404: "There is no such model or receipt.",
    408: "The body did not arrive in time.",
    413: "The body is too large.",
    429: "A limit is reached. See `retry-after` and `x-ratelimit-*`.",
    500: "A guard stopped the request, or it failed.",
    503: "It cannot be served now. See `retry-after`.",
}


def takes(body: type[Body], *answer_fields: str) -> Callable[[H], H]:
    """Declares, for /openapi.json, a route's request body and the fields that its response always has."""
    return marked(body=body, answer_fields=answer_fields)


def asks(query: type[Body]) -> Callable[[H], H]:
    """Declares, for /openapi.json, the parameters of a route's query string."""
    return marked(query=query)


@routes.get("/openapi.json")
async def describe(request: web.Request) -> web.Response:
    """The OpenAPI description of these routes."""
    served = [route for route in request.app.router.routes() if route.method != "HEAD"]
    bodies = dict.fromkeys(body for route in served if (body := getattr(route.handler, "body", None)))
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies], ref_template="#/components/schemas/{model}"
    )
    for schema in schemas["$defs"].values():
        for name in schema["properties"].keys() - set(schema.get("required", ())):  # null means the default
            schema["properties"][name] = {"anyOf": [schema["properties"][name], {"type": "null"}]}

    paths = {
        path: {route.method.lower(): _operation(path, route.handler, references)}
        for route in served
        if route.resource and ALIAS not in (path := route.resource.canonical)
    }
    components = {"schemas": schemas["$defs"] | {"Error": _ERROR}, "securitySchemes": _KEYS}
    return web.json_response(_PREAMBLE | {"paths": paths, "components": components})


def _operation(path: str, handler: Any, references: dict[Any, Json]) -> Json:
    body, is_open = getattr(handler, "body", None), getattr(handler, "open_to_all", False)
    fields, parameters = list(getattr(handler, "answer_fields", ())), re.findall(r"{(\w+)}", path)
    content: Json = {"application/json": {"schema": {"type": "object", "required": fields}}}
    if "id" in fields and body and "stream" in body.model_fields:
        content["text/event-stream"] = {}
    if path.endswith("keys"):
        content = {"application/x-pem-file": {}}
    if path.endswith(("/checkpoint", "/proof")):
        content = {"text/plain": {}}

    statuses = list(_FAILURES) if body else [503] if is_open else [401, 403, *[404] * bool(parameters), 503]
    query = handler.query.model_json_schema()["properties"] if hasattr(handler, "query") else {}
    statuses = sorted([*statuses, 400, 429]) if query else statuses
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    in_path = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in parameters]
    operation: Json = {
        "operationId": handler.__name__,
        "summary": handler.__doc__,
        "parameters": in_path + [{"name": name, "in": "query", "schema": schema} for name, schema in query.items()],
        "responses": {"200": {"description": "The answer.", "content": content}}
        | {str(status): {"description": _FAILURES[status], "content": error} for status in statuses},
    }
    if body:
        taken = {"application/json": {"schema": references[body, "validation"]}}
        operation["requestBody"] = {"required": True, "content": taken}
    return operation | {"security": []} if is_open or hasattr(handler, "key_optional") else operation
