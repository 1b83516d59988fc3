"""The tenant port."""

from aiohttp import web

from tenure.gateway import receipts
from tenure.gateway.auth import open_to_all, tenants_only
from tenure.gateway.errors import render_errors, unavailable
from tenure.gateway.headers import add_headers
from tenure.gateway.openai import routes as openai
from tenure.gateway.service import SERVICE, Service


def tenant_app(service: Service) -> web.Application:
    app = web.Application(
        middlewares=[render_errors, tenants_only(service.controls)],
        client_max_size=(1 << 20) + 64 * service.engine.window,  # room for a full window, however it is escaped
    )
    app[SERVICE] = service
    app.on_response_prepare.append(add_headers)
    app.add_routes([web.get("/health", health), web.get("/ready", ready), *openai.routes, *receipts.routes])
    return app


@open_to_all
async def health(request: web.Request) -> web.Response:
    return web.json_response({"status": "ok"})


@open_to_all
async def ready(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    if refusal := service.refusal():
        raise refusal
    if obstacle := service.engine.obstacle():
        raise unavailable("not_ready", f"A full window cannot be served: {obstacle}.")
    return web.json_response({"status": "ready"})
