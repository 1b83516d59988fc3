"""Every tenant's usage in a period, over HTTP. The route returns the same JSON as `tenure usage`."""

from typing import Literal

from aiohttp import web
from sqlalchemy import Connection

from tenure.gateway.admin.common import AUDIT_ACCESS, large_response, read
from tenure.gateway.http.auth import open_to
from tenure.gateway.http.query import When, from_query
from tenure.gateway.reports.spreadsheet import as_csv
from tenure.gateway.tenancy.keys import Role
from tenure.gateway.tenancy.usage import usage_report

routes = web.RouteTableDef()


class UsageParams(When):
    tenant: str | None = None
    by: str = "day"
    format: Literal["json", "csv"] = "json"


@routes.get("/admin/usage")
@open_to(Role.AUDITOR)
async def get_usage(request: web.Request) -> web.Response:
    args = from_query(request, UsageParams)
    await request.app[AUDIT_ACCESS].settle()

    def respond(connection: Connection) -> web.Response:
        answer = usage_report(connection, args.period, args.tenant, args.by)
        if args.format == "csv":
            return web.Response(text=as_csv(answer), content_type="text/csv")
        return large_response(answer)

    return await read(request, respond)
