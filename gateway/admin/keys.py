"""Tenants' and admins' keys over HTTP. Each route returns the same JSON as the matching command."""

from aiohttp import web

from tenure.gateway.admin.common import change, from_body, large_response, read
from tenure.gateway.http.query import Params, from_query
from tenure.gateway.tenancy import accounts, keys
from tenure.gateway.tenancy.keys import Role, expiry

routes = web.RouteTableDef()


class Lifetime(Params):
    expires: str = "never"


class NewTenantKey(Lifetime):
    tenant: str


class NewAdmin(Lifetime):
    name: str
    role: Role


class Rotation(Params):
    expires: str | None = None
    grace: str = "now"


class Expiry(Params):
    at: str = "now"


class TenantFilter(Params):
    tenant: str | None = None


def created(key: keys.NewKey | keys.Successor, **owner: str) -> web.Response:
    return web.json_response(owner | key._asdict(), status=201)


@routes.get("/admin/{kind:keys|admins}")
async def list_keys(request: web.Request) -> web.Response:
    kind = request.match_info["kind"]
    tenant = from_query(request, TenantFilter).tenant if kind == "keys" else None
    return await read(
        request, lambda c: large_response({kind: accounts.list_keys(c, admin=kind == "admins", tenant=tenant)})
    )


@routes.post("/admin/keys")
async def create_key(request: web.Request) -> web.Response:
    args = await from_body(request, NewTenantKey)
    key = await change(request, lambda c: accounts.create_key(c, args.tenant, expiry(args.expires)))
    return created(key, tenant=args.tenant)


@routes.post("/admin/admins")
async def create_admin(request: web.Request) -> web.Response:
    args = await from_body(request, NewAdmin)
    key = await change(request, lambda c: accounts.create_admin(c, args.name, args.role, expiry(args.expires)))
    return created(key, name=args.name, role=args.role.value)


@routes.post("/admin/{kind:keys|admins}/{id}/revoke")
async def revoke_key(request: web.Request) -> web.Response:
    key_id = request.match_info["id"]
    await change(request, lambda c: keys.revoke(c, key_id, admin=request.match_info["kind"] == "admins"))
    return web.json_response({"key_id": key_id, "revoked": True})


@routes.post("/admin/keys/{id}/expire")
async def expire_key(request: web.Request) -> web.Response:
    args, key_id = await from_body(request, Expiry), request.match_info["id"]
    return web.json_response(await change(request, lambda c: keys.expire(c, key_id, expiry(args.at, "at"))))


@routes.post("/admin/keys/{id}/rotate")
async def rotate_key(request: web.Request) -> web.Response:
    args, key_id = await from_body(request, Rotation), request.match_info["id"]
    return created(await change(request, lambda c: keys.rotate(c, key_id, expiry(args.grace, "grace"), args.expires)))
