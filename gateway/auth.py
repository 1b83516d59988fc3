"""Authentication. It wraps a whole port, so a route is closed unless it is marked open."""

from collections.abc import Callable
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from tenure.gateway.errors import ApiError, suspended, unavailable
from tenure.gateway.tenancy.controls import Admin, Caller, Controls
from tenure.gateway.tenancy.keys import Role

H = TypeVar("H", bound=Callable[..., object])

CALLER = web.RequestKey("caller", Caller)
ADMIN = web.RequestKey("admin", Admin)

_RANK = {role: rank for rank, role in enumerate(Role)}  # each role may do what those before it may


def open_to_all(handler: H) -> H:
    handler.__dict__["open_to_all"] = True
    return handler


def open_to(role: Role) -> Callable[[H], H]:
    """On the admin port, a route without this mark is for operators only."""

    def mark(handler: H) -> H:
        handler.__dict__["role"] = role
        return handler

    return mark


def tenants_only(controls: Controls) -> Middleware:
    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not getattr(request.match_info.handler, "open_to_all", False):
            caller = request[CALLER] = await _identify(request, controls, Caller)
            if caller.tenant in controls.suspended:
                raise suspended()
        return await handler(request)

    return authenticate


def admins_only(controls: Controls) -> Middleware:
    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if getattr(request.match_info.handler, "open_to_all", False):
            return await handler(request)
        admin = request[ADMIN] = await _identify(request, controls, Admin)
        needed = getattr(request.match_info.handler, "role", Role.OPERATOR)
        if _RANK[admin.role] < _RANK[needed] and not request.match_info.http_exception:
            raise ApiError(403, "forbidden", f"This needs the {needed} role, and the key has {admin.role}.")
        return await handler(request)

    return authenticate


Identity = TypeVar("Identity", Caller, Admin)


async def _identify(request: web.Request, controls: Controls, kind: type[Identity]) -> Identity:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    key = (bearer.strip() if scheme.lower() == "bearer" else "") or request.headers.get("x-api-key", "")
    challenge = {"www-authenticate": "Bearer"}
    if not key:
        message = "No API key was given. Send one as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise ApiError(401, "missing_api_key", message, headers=challenge)
    identity = await controls.find(key)
    if not controls.vouches_for(identity):
        raise unavailable("database_unavailable", "The server cannot read its database.")
    if not isinstance(identity, kind):
        message = (
            f"The API key is not a valid {'admin' if kind is Admin else 'tenant'} key, or has expired or been revoked."
        )
        raise ApiError(401, "invalid_api_key", message, headers=challenge)
    return identity
