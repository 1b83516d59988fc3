"""Builds the aiohttp application that serves the tenant port, which is the inference API."""

from collections.abc import Collection

from aiohttp import web

from tenure.gateway.errors import unavailable
from tenure.gateway.generation.service import AUDIT, CONTROLS, METER, MODELS, SERVICE, Service
from tenure.gateway.http.auth import CALLER, open_to_all, tenants_only
from tenure.gateway.http.base_urls import with_aliases
from tenure.gateway.http.body import BODY_LIMITS, BodyLimits
from tenure.gateway.http.cors import Cors
from tenure.gateway.http.errors import render_errors
from tenure.gateway.http.response_writer import add_headers
from tenure.gateway.protocols import models, openapi, proofs, receipts, reranking, tokenizing, usage
from tenure.gateway.protocols.anthropic import routes as anthropic
from tenure.gateway.protocols.openai import routes as openai


def tenant_app(service: Service, cors_origins: Collection[str] = ()) -> web.Application:
    cors, authenticate = Cors(cors_origins), tenants_only(service.controls, service.budgets)
    app = web.Application(middlewares=[render_errors, cors.answer_preflight, authenticate])
    app[SERVICE], app[MODELS], app[AUDIT] = service, service.models, service.audit
    app[CONTROLS], app[METER], app[BODY_LIMITS] = service.controls, service.meter, _body_limits
    app[receipts.STATEMENT_TURNS] = receipts.StatementTurns()
    app.on_response_prepare.extend([add_headers, cors.add_headers, _add_limits])
    app.add_routes([web.get("/health", health), web.get("/ready", ready)])
    for module in (openai, anthropic, reranking, tokenizing, models, usage, receipts, proofs, openapi):
        app.add_routes(with_aliases(module.routes))
    return app


def _body_limits(request: web.Request) -> BodyLimits:
    service = request.app[SERVICE]
    windows = [model.engine.window for model in service.models.of(request[CALLER].tenant)]
    return BodyLimits.for_window(service.client_seconds, max(windows, default=0))


async def _add_limits(request: web.Request, response: web.StreamResponse) -> None:
    if CALLER in request:
        response.headers.update(request.app[METER].headers(request[CALLER].tenant))


@open_to_all
async def health(request: web.Request) -> web.Response:
    """Whether the process is alive."""
    return web.json_response({"status": "ok"})


@open_to_all
async def ready(request: web.Request) -> web.Response:
    """Whether a request could be served now."""
    service = request.app[SERVICE]
    if refusal := service.intake.refusal():
        raise refusal
    if obstacle := service.models.obstacle():
        raise unavailable("not_ready", f"A full window cannot be served: {obstacle}.")
    return web.json_response({"status": "ready"})
