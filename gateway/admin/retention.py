"""The archive and the legal holds over HTTP. Each route returns the same JSON as the matching command."""

from aiohttp import web
from sqlalchemy import Connection

from tenure.engine.audit import control
from tenure.gateway.admin.common import AUDIT_ACCESS, change, from_body, large_response, read
from tenure.gateway.http.auth import open_to
from tenure.gateway.http.query import Params, When
from tenure.gateway.tenancy.keys import Role

listings = web.RouteTableDef()
changes = web.RouteTableDef()  # these need a running server


class HoldName(Params):
    name: str


class NewHold(When, HoldName):
    reason: str = ""


@listings.get("/admin/audit/segments")
@open_to(Role.AUDITOR)
async def list_segments(request: web.Request) -> web.Response:
    def respond(connection: Connection) -> web.Response:
        catalog, folder = request.app[AUDIT_ACCESS].inquiry.archive.open(connection)
        return large_response({"archive": folder.location, "segments": [each.shown() for each in catalog.segments]})

    return await read(request, respond)


@listings.get("/admin/audit/holds")
@open_to(Role.AUDITOR)
async def list_holds(request: web.Request) -> web.Response:
    return web.json_response({"holds": [hold.shown() for hold in (await read(request, control.active_holds)).values()]})


@changes.post("/admin/audit/holds")
async def place_hold(request: web.Request) -> web.Response:
    args = await from_body(request, NewHold)
    hold = await change(
        request, lambda c: control.place_hold(c, args.name, since=args.since, until=args.until, reason=args.reason)
    )
    return web.json_response(hold.shown(), status=201)


@changes.post("/admin/audit/holds/release")
async def release_hold(request: web.Request) -> web.Response:
    args = await from_body(request, HoldName)
    await change(request, lambda c: control.release_hold(c, args.name))
    return web.json_response({"name": args.name, "released": True})
