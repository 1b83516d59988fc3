"""A tenant's own usage and limits."""

from typing import Any, Literal

from aiohttp import web
from pydantic import Field

from tenure.engine.audit.times.clock import iso
from tenure.gateway.generation.service import AUDIT, CONTROLS, METER
from tenure.gateway.http.auth import CALLER
from tenure.gateway.http.cpu_budget import BUDGET
from tenure.gateway.http.query import as_bad_request, from_query
from tenure.gateway.http.response_writer import large_json
from tenure.gateway.protocols.openapi import asks
from tenure.gateway.protocols.receipts import OwnPeriod
from tenure.gateway.reports.spreadsheet import as_csv
from tenure.gateway.tenancy.meter import Meter
from tenure.gateway.tenancy.usage import month_of, usage_report

routes = web.RouteTableDef()


class Breakdown(OwnPeriod):
    by: str = Field("day", description="Any of day, model, key and user, with commas between them.")
    user: str | None = Field(None, description="Counts only the requests whose `user` field was this.")
    format: Literal["json", "csv"] = "json"


@routes.get("/v1/usage")
@asks(Breakdown)
async def get_usage(request: web.Request) -> web.Response:
    """The caller's usage this month (UTC) and its limits. With any parameter, its usage in a period, in rows."""
    audit, tenant = request.app[AUDIT], request[CALLER].tenant
    if not request.query.keys() & Breakdown.model_fields.keys():
        return web.json_response(standing(request.app[METER], tenant))
    asked = from_query(request, Breakdown)
    period, salt = asked.period, request.app[CONTROLS].identity(tenant).salt
    # Format 1 keyed a user's digest by the tenant's name.
    digests = [audit.digests.user(scope, asked.user) for scope in (salt, tenant)] if asked.user else None

    def respond() -> web.Response:
        with audit.inquiry.database.read() as connection, as_bad_request():
            report = usage_report(connection, period, tenant, asked.by, digests)
        if asked.format == "csv":
            return web.Response(text=as_csv(report), content_type="text/csv")
        return web.Response(body=large_json({"tenant": tenant, **report}), content_type="application/json")

    await audit.log.settled()
    return await request[BUDGET].run(respond)


def standing(meter: Meter, tenant: str) -> dict[str, Any]:
    since, until = map(iso, month_of(meter.clock()))
    used = meter.this_month(tenant)
    return {
        "tenant": tenant,
        "since": since,
        "until": until,
        **used.shown(with_cost=bool(used.cost or meter.limits_of(tenant).monthly_budget)),
        "running": meter.accounts[tenant].running,
        "limits": meter.limits_of(tenant)._asdict(),
        "remaining": meter.remaining(tenant),
    }
