"""Forensic queries over HTTP. Each route returns the same JSON as the matching `tenure audit` command."""

from collections.abc import Callable
from typing import Literal

from aiohttp import web
from pydantic import Field

from tenure.engine.audit import questions
from tenure.engine.audit.proving import notice_signer
from tenure.engine.audit.questions import Answer, Inquiry, Verdict
from tenure.gateway.admin.common import AUDIT_ACCESS, from_body, in_turn, large_response, settled_inquiry
from tenure.gateway.http.auth import open_to
from tenure.gateway.http.query import Params, When, from_query
from tenure.gateway.reports import signed_notice, spreadsheet
from tenure.gateway.tenancy.keys import Role
from tenure.gateway.threads import ThreadLimit

routes = web.RouteTableDef()


class AffectedParams(When):
    model: str | None = None
    tenant: str | None = None
    rebuild: bool = False
    format: Literal["json", "csv"] = "json"


class FindParams(When):
    tenant: str | None = None
    user: str | None = None
    key_id: str | None = None
    trace_id: str | None = None
    verdict: Verdict | None = None
    limit: int = Field(1000, ge=1, le=1_000_000)
    model: str | None = None
    with_readers: bool = False
    format: Literal["json", "csv"] = "json"


class PageParams(When):
    worker: str
    page: int


class ReportParams(When):
    format: Literal["json", "markdown"] = "json"


class SqlParams(Params):
    query: str = Field(max_length=100_000)
    timeout: float = Field(30, gt=0, le=600)
    limit: int = Field(100_000, ge=1, le=1_000_000)
    format: Literal["json", "csv"] = "json"


async def _ask(
    request: web.Request,
    question: Callable[[Inquiry], Answer],
    render: Callable[[Answer], web.Response] = large_response,
    threads: ThreadLimit | None = None,
) -> web.Response:
    inquiry = await settled_inquiry(request)
    return await in_turn(threads or request.app[AUDIT_ACCESS].question_threads, lambda: render(question(inquiry)))


def _json_or_csv(form: str, write_csv: Callable[[Answer], str]) -> Callable[[Answer], web.Response]:
    def as_csv(answer: Answer) -> web.Response:
        flags = {f"x-tenure-{name}": str(answer[name]).lower() for name in ("complete", "truncated") if name in answer}
        flags |= {f"x-tenure-covers-{end}": time for end, time in answer["evidence"]["covers"].items() if time}
        return web.Response(text=write_csv(answer), content_type="text/csv", headers=flags)

    return as_csv if form == "csv" else large_response


@routes.get("/admin/audit/affected")
@open_to(Role.AUDITOR)
async def get_affected(request: web.Request) -> web.Response:
    args = from_query(request, AffectedParams)
    render = _json_or_csv(args.format, spreadsheet.affected_csv)
    return await _ask(
        request, lambda i: questions.affected(i, args.period, args.model, args.tenant, args.rebuild), render
    )


@routes.get("/admin/audit/find")
@open_to(Role.AUDITOR)
async def get_find(request: web.Request) -> web.Response:
    args = from_query(request, FindParams)
    filters = args.model_dump(exclude={"since", "until", "format"})
    render = _json_or_csv(args.format, spreadsheet.found_csv)
    return await _ask(request, lambda i: questions.find(i, args.period, **filters), render)


@routes.get("/admin/audit/request/{id}")
@open_to(Role.AUDITOR)
async def get_request(request: web.Request) -> web.Response:
    return await _ask(request, lambda i: questions.request(i, request.match_info["id"]))


@routes.get("/admin/audit/page/{worker}/{page}")
@open_to(Role.AUDITOR)
async def get_page(request: web.Request) -> web.Response:
    args = from_query(request, PageParams, **request.match_info)
    return await _ask(request, lambda i: questions.page(i, args.period, args.worker, args.page))


@routes.get("/admin/audit/reached/{tenant:.+}")
@open_to(Role.AUDITOR)
async def get_reached(request: web.Request) -> web.Response:
    args = from_query(request, When)
    return await _ask(request, lambda i: questions.reached(i, args.period, request.match_info["tenant"]))


@routes.get("/admin/audit/report/{tenant:.+}")
@open_to(Role.AUDITOR)
async def get_report(request: web.Request) -> web.Response:
    args = from_query(request, ReportParams)
    inquiry = await settled_inquiry(request)

    def signed() -> web.Response:
        report, sign = questions.report(inquiry, args.period, request.match_info["tenant"]), notice_signer(inquiry)
        if args.format == "json":
            return large_response(signed_notice.as_json(report, sign))
        return web.Response(text=signed_notice.as_markdown(report, sign), content_type="text/markdown")

    return await in_turn(request.app[AUDIT_ACCESS].question_threads, signed)


@routes.get("/admin/audit/sql")
@routes.post("/admin/audit/sql")
@open_to(Role.AUDITOR)
async def ask_sql(request: web.Request) -> web.Response:
    args = await from_body(request, SqlParams) if request.method == "POST" else from_query(request, SqlParams)
    render, threads = _json_or_csv(args.format, spreadsheet.as_csv), request.app[AUDIT_ACCESS].sql_threads
    return await _ask(request, lambda i: questions.run_sql(i, args.query, args.timeout, args.limit), render, threads)


@routes.get("/admin/audit/verify")
@open_to(Role.AUDITOR)
async def get_verify(request: web.Request) -> web.Response:
    return await _ask(request, Inquiry.verify)
