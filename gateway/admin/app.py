"""The admin port."""

from collections.abc import Callable

from aiohttp import web

from tenure.gateway.admin import audit, models, status, tenants, workers
from tenure.gateway.admin.terms import DESK, Desk, name_mistakes
from tenure.gateway.auth import admins_only
from tenure.gateway.body import INTAKE, Intake
from tenure.gateway.console import routes as console
from tenure.gateway.errors import render_errors
from tenure.gateway.headers import add_headers
from tenure.gateway.service import SERVICE, Service
from tenure.gateway.telemetry.vitals import VITALS, Vitals
from tenure.gateway.tenancy.controls import Controls
from tenure.gateway.threads import TenantThreads


def forensic_app(desk: Desk, controls: Controls, client_seconds: float) -> web.Application:
    """All that needs only a log."""
    app = web.Application(middlewares=[render_errors, admins_only(controls), name_mistakes])
    app[DESK], app[INTAKE] = desk, Intake(client_seconds, TenantThreads())
    app.on_response_prepare.extend([add_headers, _keep_private])
    app.add_routes([*audit.routes, *console.routes])
    return app


def admin_app(service: Service, vitals: Vitals, scrape: Callable[[], bytes]) -> web.Application:
    app = forensic_app(Desk(service.inquiry, service.log.settled), service.controls, service.client_seconds)
    app[SERVICE], app[VITALS], app[status.SCRAPE] = service, vitals, scrape
    app.add_routes([*status.routes, *models.routes, *tenants.routes, *workers.routes])
    return app


async def _keep_private(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["cache-control"] = "no-store"
