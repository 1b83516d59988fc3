"""Routes that list, add and drain workers in the roster, which is the set of workers that a cluster should have."""

from typing import Literal

from aiohttp import web
from pydantic import PositiveInt

from tenure.engine.audit.control import Change
from tenure.engine.audit.errors import blaming
from tenure.engine.cluster import roster
from tenure.gateway.admin.common import change, from_body, read
from tenure.gateway.http.query import Params
from tenure.gateway.tenancy.accounts import require_open

routes = web.RouteTableDef()


class NewWorker(Params):
    pool: Literal["prefill", "decode"]
    tenant: str | None = None
    pool_tokens: PositiveInt | None = None
    cell: str | None = None
    model: str | None = None


@routes.get("/admin/roster")
async def get_roster(request: web.Request) -> web.Response:
    return web.json_response({"workers": await read(request, roster.described)})


@routes.post("/admin/roster")
async def add_worker(request: web.Request) -> web.Response:
    args = await from_body(request, NewWorker)

    def add(change: Change) -> str:
        if args.tenant is not None:
            with blaming("tenant"):
                require_open(change.connection, args.tenant)
        return roster.add(change, args.pool, args.tenant, args.pool_tokens, args.cell, args.model)

    return web.json_response({"name": await change(request, add)}, status=201)


@routes.post("/admin/roster/{name}/drain")
async def drain_worker(request: web.Request) -> web.Response:
    name = request.match_info["name"]
    await change(request, lambda c: roster.drain(c, name))
    return web.json_response({"name": name, "drained": True})
