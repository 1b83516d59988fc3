"""Builds the aiohttp application that serves the admin port."""

from collections.abc import Callable

from aiohttp import web

from tenure.gateway.admin import (
    adapters,
    audit,
    keys,
    models,
    retention,
    session,
    snapshot,
    status,
    tenants,
    usage,
    workers,
)
from tenure.gateway.admin.common import AUDIT_ACCESS, AuditAccess, name_mistakes
from tenure.gateway.console import routes as console
from tenure.gateway.generation.service import CONTROLS, METER, MODELS, Service
from tenure.gateway.http.auth import admins_only
from tenure.gateway.http.body import BODY_LIMITS, BodyLimits
from tenure.gateway.http.cpu_budget import CpuBudgets
from tenure.gateway.http.errors import render_errors
from tenure.gateway.http.response_writer import add_headers
from tenure.gateway.tenancy.adapters.store import AdapterStore
from tenure.gateway.tenancy.controls import Controls


def forensic_app(
    access: AuditAccess, controls: Controls, budgets: CpuBudgets, client_seconds: float
) -> web.Application:
    """Builds the routes that need only an audit log, so that `tenure console` can serve them without a model."""
    app = web.Application(middlewares=[render_errors, admins_only(controls, budgets), name_mistakes])
    limits = BodyLimits.for_window(client_seconds, 0)._replace(size=1 << 20)
    app[AUDIT_ACCESS], app[BODY_LIMITS] = access, lambda _: limits
    app.on_response_prepare.extend([add_headers, _keep_private])
    app.add_routes(
        [*audit.routes, *retention.listings, *snapshot.routes, *usage.routes, *session.routes, *console.routes]
    )
    return app


def admin_app(service: Service, vitals: status.Vitals, scrape: Callable[[], bytes]) -> web.Application:
    access = AuditAccess(service.audit.inquiry, service.audit.log.settled)
    app = forensic_app(access, service.controls, service.budgets, service.client_seconds)
    app[MODELS], app[CONTROLS], app[METER] = service.models, service.controls, service.meter
    app[status.VITALS], app[status.SCRAPE] = vitals, scrape
    app[adapters.ADAPTERS] = AdapterStore(service.audit.inquiry.database, service.audit.digests.adapters_key())
    app.add_routes(adapters.routes)
    app.add_routes([*status.routes, *models.routes, *tenants.routes, *keys.routes, *workers.routes, *retention.changes])
    return app


async def _keep_private(request: web.Request, response: web.StreamResponse) -> None:
    response.headers["cache-control"] = "no-store"
