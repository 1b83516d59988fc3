"""The tenant port."""

from aiohttp import web

from tenure.gateway import models, openapi, receipts
from tenure.gateway.anthropic import routes as anthropic
from tenure.gateway.auth import open_to_all, tenants_only
from tenure.gateway.errors import render_errors, unavailable
from tenure.gateway.headers import add_headers
from tenure.gateway.openai import routes as openai
from tenure.gateway.service import SERVICE, Service


def tenant_app(service: Service) -> web.Application:
    app = web.Application(
        middlewares=[render_errors, tenants_only(service.controls)],
        client_max_size=(4 << 20) + 64 * service.engine.window,  # room for a full window, however it is escaped
    )
    app[SERVICE] = service
    app.on_response_prepare.append(add_headers)
    app.add_routes(
        [
            web.get("/health", health),
            web.get("/ready", ready),
            *openai.routes,
            *anthropic.routes,
            *models.routes,
            *receipts.routes,
            *openapi.routes,
        ]
    )
    return app


@open_to_all
async def health(request: web.Request) -> web.Response:
    """Whether the process is alive."""
    return web.json_response({"status": "ok"})


@open_to_all
async def ready(request: web.Request) -> web.Response:
    """Whether a request could be served now."""
    service = request.app[SERVICE]
    if refusal := service.refusal():
        raise refusal
    if obstacle := service.engine.obstacle():
        raise unavailable("not_ready", f"A full window cannot be served: {obstacle}.")
    return web.json_response({"status": "ready"})
