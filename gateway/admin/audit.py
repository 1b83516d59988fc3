"""The forensic questions over HTTP. Each answers with the JSON that its command prints."""

import dataclasses
from collections.abc import Callable
from typing import Literal, TypeVar

from aiohttp import web
from pydantic import ConfigDict, Field

from tenure.engine.audit.clock import now_ms
from tenure.engine.audit.questions import affected, notice, pages, requests, sql, tenant
from tenure.engine.audit.questions.inquiry import Answer, Inquiry
from tenure.engine.audit.questions.period import BadQuestion, Period
from tenure.engine.audit.questions.responses import NotFound
from tenure.engine.audit.replay.state import Verdict
from tenure.gateway.accounts import Role
from tenure.gateway.auth import ADMIN, open_to
from tenure.gateway.body import Body, read_body, validated
from tenure.gateway.errors import ApiError
from tenure.gateway.service import SERVICE
from tenure.gateway.threads import on_own_thread

routes = web.RouteTableDef()


class Terms(Body):
    model_config = ConfigDict(extra="forbid")  # a mistyped filter must not pass for a narrower answer


class When(Terms):
    since: str | None = None
    until: str | None = None

    @property
    def period(self) -> Period:
        return Period.parse(self.since, self.until, now_ms())


class AffectedTerms(When):
    model: str | None = None
    tenant: str | None = None
    rebuild: bool = False


class FindTerms(When):
    tenant: str | None = None
    user: str | None = None
    key_id: str | None = None
    trace_id: str | None = None
    verdict: Verdict | None = None
    limit: int = Field(1000, ge=1, le=1_000_000)


class PageTerms(When):
    worker: str
    page: int


class ReportTerms(When):
    format: Literal["json", "markdown"] = "json"


class SqlTerms(Terms):
    query: str = Field(max_length=100_000)
    timeout: float = Field(30, gt=0, le=600)
    limit: int = Field(100_000, ge=1, le=1_000_000)
    format: Literal["json", "csv"] = "json"


T = TypeVar("T", bound=Terms)


def _terms(request: web.Request, model: type[T], **from_path: str) -> T:
    return validated({name: value for name, value in request.query.items() if value} | from_path, model)


async def _ask(request: web.Request, question: Callable[[Inquiry], Answer]) -> Answer:
    service, admin = request.app[SERVICE], request[ADMIN]
    await service.log.settled()
    try:
        return await on_own_thread(lambda: question(dataclasses.replace(service.inquiry, actor=admin.actor)))
    except BadQuestion as error:
        raise ApiError(400, "invalid_parameter", str(error)) from error
    except NotFound as error:
        raise ApiError(404, "not_found", str(error)) from error
    except sql.TooSlow as error:
        raise ApiError(400, "query_timeout", str(error)) from error


@routes.get("/admin/audit/affected")
@open_to(Role.AUDITOR)
async def get_affected(request: web.Request) -> web.Response:
    t = _terms(request, AffectedTerms)
    return web.json_response(
        await _ask(request, lambda i: affected.affected(i, t.period, t.model, t.tenant, t.rebuild))
    )


@routes.get("/admin/audit/find")
@open_to(Role.AUDITOR)
async def get_find(request: web.Request) -> web.Response:
    t = _terms(request, FindTerms)
    filters = t.model_dump(exclude={"since", "until"})
    return web.json_response(await _ask(request, lambda i: requests.find(i, t.period, **filters)))


@routes.get("/admin/audit/request/{id}")
@open_to(Role.AUDITOR)
async def get_request(request: web.Request) -> web.Response:
    return web.json_response(await _ask(request, lambda i: requests.request(i, request.match_info["id"])))


@routes.get("/admin/audit/page/{worker}/{page}")
@open_to(Role.AUDITOR)
async def get_page(request: web.Request) -> web.Response:
    t = _terms(request, PageTerms, **request.match_info)
    return web.json_response(await _ask(request, lambda i: pages.page(i, t.period, t.worker, t.page)))


@routes.get("/admin/audit/reached/{tenant:.+}")
@open_to(Role.AUDITOR)
async def get_reached(request: web.Request) -> web.Response:
    t = _terms(request, When)
    return web.json_response(await _ask(request, lambda i: tenant.reached(i, t.period, request.match_info["tenant"])))


@routes.get("/admin/audit/report/{tenant:.+}")
@open_to(Role.AUDITOR)
async def get_report(request: web.Request) -> web.Response:
    t = _terms(request, ReportTerms)
    report = await _ask(request, lambda i: tenant.report(i, t.period, request.match_info["tenant"]))
    if t.format == "markdown":
        return web.Response(text=notice.markdown(report), content_type="text/markdown")
    return web.json_response(report)


@routes.get("/admin/audit/sql")
@routes.post("/admin/audit/sql")
@open_to(Role.AUDITOR)
async def ask_sql(request: web.Request) -> web.Response:
    t = (
        await read_body(request, SqlTerms, request[ADMIN].actor)
        if request.method == "POST"
        else _terms(request, SqlTerms)
    )
    answer = await _ask(request, lambda i: sql.run_sql(i, t.query, t.timeout, t.limit))
    if t.format == "csv":
        flags = {f"x-tenure-{name}": str(answer[name]).lower() for name in ("complete", "truncated")}
        return web.Response(text=sql.as_csv(answer), content_type="text/csv", headers=flags)
    return web.json_response(answer)


@routes.get("/admin/audit/verify")
@open_to(Role.AUDITOR)
async def get_verify(request: web.Request) -> web.Response:
    return web.json_response(await _ask(request, Inquiry.verify))
