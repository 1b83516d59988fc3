"""The admin port's application, and its view of the workers."""

from aiohttp import web

from tenure.gateway.accounts import Role
from tenure.gateway.admin import audit, models
from tenure.gateway.auth import admins_only, open_to
from tenure.gateway.errors import render_errors
from tenure.gateway.headers import add_headers
from tenure.gateway.service import SERVICE, Service


def admin_app(service: Service) -> web.Application:
    app = web.Application(middlewares=[render_errors, admins_only(service.controls)])
    app[SERVICE] = service
    app.on_response_prepare.append(add_headers)
    app.add_routes([web.get("/admin/workers", workers), *models.routes, *audit.routes])
    return app


@open_to(Role.MONITOR)
async def workers(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    return web.json_response(
        {
            "window": service.engine.window,
            "workers": [status._asdict() for status in service.engine.workers()],
            "guard_trips": service.guard_trips,
            "canaries": service.canary_results,
        }
    )
