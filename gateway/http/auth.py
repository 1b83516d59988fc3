"""Authentication middleware. It wraps a whole port, so a route needs a key unless it is marked `open_to_all`.

Once the caller is known, the rest of the request is charged to that caller's CPU budget.
"""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from tenure.engine.audit.records.identity import Identity
from tenure.gateway.errors import ApiError, suspended, unavailable
from tenure.gateway.http.cpu_budget import BUDGET, CpuBudgets
from tenure.gateway.tenancy.controls import Admin, Caller, Controls
from tenure.gateway.tenancy.keys import Role

H = TypeVar("H", bound=Callable[..., object])

CALLER = web.RequestKey("caller", Caller)
TENANT_IDENTITY = web.RequestKey("tenant_identity", Identity)
ADMIN = web.RequestKey("admin", Admin)

_RANK = {role: rank for rank, role in enumerate(Role)}  # a role includes the rights of every lower role


def marked(**marks: object) -> Callable[[H], H]:
    """A decorator that sets attributes on a handler, for the middleware and /openapi.json to read."""

    def mark(handler: H) -> H:
        handler.__dict__.update(marks)
        return handler

    return mark


open_to_all = marked(open_to_all=True)
# For a tenants' route that needs no key, but is not cheap. Callers who send none share one CPU budget.
key_optional = marked(key_optional=True)


def open_to(role: Role) -> Callable[[H], H]:
    """Sets the lowest role that may call an admin route. A route without this decorator is for operators only."""
    return marked(role=role)


def tenants_only(controls: Controls, budgets: CpuBudgets) -> Middleware:
    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if getattr(request.match_info.handler, "open_to_all", False):
            return await _handle_for_anyone(request, handler, budgets)
        if getattr(request.match_info.handler, "key_optional", False) and not _key_in(request):
            request[BUDGET] = budgets.of(None)
            async with request[BUDGET].request():
                return await handler(request)
        caller = request[CALLER] = await _identify(request, controls, budgets, Caller)
        request[TENANT_IDENTITY] = controls.identity(caller.tenant)
        request[BUDGET] = budgets.of(caller.tenant)
        budgets.note_activity(caller.tenant)
        async with request[BUDGET].request():
            if caller.tenant in controls.suspended:
                raise suspended()
            return await handler(request)

    return authenticate


def admins_only(controls: Controls, budgets: CpuBudgets) -> Middleware:
    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if getattr(request.match_info.handler, "open_to_all", False):
            return await _handle_for_anyone(request, handler, budgets)
        admin = request[ADMIN] = await _identify(request, controls, budgets, Admin)
        needed = getattr(request.match_info.handler, "role", Role.OPERATOR)
        request[BUDGET] = budgets.of(admin)
        is_a_change = admin.role is needed is Role.OPERATOR and request.method != "GET"  # such as the kill switch
        async with request[BUDGET].request(urgent=is_a_change):
            if _RANK[admin.role] < _RANK[needed] and not request.match_info.http_exception:
                raise ApiError(403, "forbidden", f"This needs the {needed} role, and the key has {admin.role}.")
            return await handler(request)

    return authenticate


async def _handle_for_anyone(request: web.Request, handler: Handler, budgets: CpuBudgets) -> web.StreamResponse:
    """Routes that need no key are cheap and are never throttled, so that a flood cannot make a health check fail."""
    async with budgets.open_routes:
        await asyncio.sleep(0)  # under the lock, this lets only one such request into each event loop iteration
    return await handler(request)


Owner = TypeVar("Owner", Caller, Admin)


async def _identify(request: web.Request, controls: Controls, budgets: CpuBudgets, kind: type[Owner]) -> Owner:
    try:
        return await _check_key(request, controls, kind)
    except ApiError:
        async with budgets.of(None).request():
            raise


def _key_in(request: web.Request) -> str:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    return (bearer.strip() if scheme.lower() == "bearer" else "") or request.headers.get("x-api-key", "")


async def _check_key(request: web.Request, controls: Controls, kind: type[Owner]) -> Owner:
    key = _key_in(request)
    challenge = {"www-authenticate": "Bearer"}
    if not key:
        message = "No API key was given. Send one as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, "missing_api_key", message, headers=challenge)
    identity = await controls.find(key)
    if not controls.vouches_for(identity):
        raise unavailable("database_unavailable", "The server cannot read its database.")
    if not isinstance(identity, kind):
        wanted = "admin" if kind is Admin else "tenant"
        message = f"The API key is not a valid {wanted} key, or has expired or been revoked."
        raise ApiError(401, "invalid_api_key", message, headers=challenge)
    return identity
