"""tenure audit: forensic queries on the audit log."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from sqlalchemy import select

from tenure.engine.audit.log.tables import tenants
from tenure.engine.audit.queries import affected, notice, pages, requests, spreadsheet, sql, tenant
from tenure.engine.audit.queries.inquiry import Answer, Inquiry
from tenure.engine.audit.records.lookalikes import lookalike
from tenure.engine.audit.replay.state import Verdict
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.audit.times.parsing import parse_period
from tenure.ops.commands import answers
from tenure.ops.commands.common import AsJson, PublicKeys, Ray, Since, Until, inquiring, print_json, with_settings
from tenure.ops.settings import BadSettings, Settings

audit = typer.Typer(
    help="Query the audit log. Exit status 1 means that the evidence is incomplete.", no_args_is_help=True
)

AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")]
Show = Callable[[Answer], None]


def _csv_or(show: Show, render: Callable[[Answer], str], *, as_csv: bool, as_json: bool) -> Show:
    if as_csv and as_json:
        raise BadSettings("Give --csv or --json, not both.")
    return (lambda answer: answers.show_csv(render(answer), answer)) if as_csv else show


def _ask(
    settings: Settings,
    as_json: bool,
    show: Show,
    question: Callable[[Inquiry], Answer],
    public_keys: list[Path] | None = None,
    ray: str | None = None,
) -> None:
    with inquiring(settings, public_keys, ray) as inquiry:
        answer = question(inquiry)
    (print_json if as_json else show)(answer)
    raise typer.Exit(not answer["complete"])


@audit.command("affected")
@with_settings()
def ask_affected(
    settings: Settings,
    since: Since = None,
    until: Until = None,
    model: str | None = None,
    name: Annotated[str | None, typer.Option("--tenant", help="Only leaks to or from this tenant.")] = None,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Replay the log from its start, and correct the stored verdicts.")
    ] = False,
    public_keys: PublicKeys = None,
    ray: Ray = None,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Count the responses that carried another tenant's data, and show whose data reached whom."""
    period = parse_period(since, until, now_ms())
    show = _csv_or(answers.show_affected, spreadsheet.affected_csv, as_csv=as_csv, as_json=as_json)
    _ask(settings, as_json, show, lambda i: affected.affected(i, period, model, name, rebuild), public_keys, ray)


@audit.command("find")
@with_settings()
def ask_find(
    settings: Settings,
    name: Annotated[str | None, typer.Option("--tenant")] = None,
    since: Since = None,
    until: Until = None,
    user: Annotated[str | None, typer.Option(help="The request's `user` field, as it was sent.")] = None,
    key_id: str | None = None,
    trace_id: str | None = None,
    verdict: Verdict | None = None,
    limit: Annotated[int, typer.Option(min=1, max=2**31, help="List only the newest N matches.")] = 1000,
    model: str | None = None,
    with_readers: Annotated[
        bool, typer.Option("--with-readers", help="Add the responses that read their data, as `affected` does.")
    ] = False,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """List requests and their verdicts."""
    period = parse_period(since, until, now_ms())
    show = _csv_or(answers.show_found, spreadsheet.found_csv, as_csv=as_csv, as_json=as_json)
    filters = name, user, key_id, trace_id, verdict, limit, model, with_readers
    _ask(settings, as_json, show, lambda i: requests.find(i, period, *filters))


@audit.command("request")
@with_settings()
def ask_request(settings: Settings, request_id: str, as_json: AsJson = False) -> None:
    """Show one request's verdict, its timeline, the pages that it read, and who had written them."""
    _ask(settings, as_json, answers.show_request, lambda i: requests.request(i, request_id))


@audit.command("page")
@with_settings()
def ask_page(
    settings: Settings, worker: str, page: int, since: Since = None, until: Until = None, as_json: AsJson = False
) -> None:
    """Show who held a page, when, and whether it was scrubbed in between."""
    period = parse_period(since, until, now_ms())
    _ask(settings, as_json, answers.show_page, lambda i: pages.page(i, period, worker, page))


@audit.command("reached")
@with_settings()
def ask_reached(
    settings: Settings,
    name: Annotated[str, typer.Argument(metavar="TENANT")],
    since: Since = None,
    until: Until = None,
    as_json: AsJson = False,
) -> None:
    """Show which of a tenant's requests, and which of their tokens, reached another tenant."""
    period = parse_period(since, until, now_ms())
    _ask(settings, as_json, answers.show_reached, lambda i: tenant.reached(i, period, name))


@audit.command("report")
@with_settings()
def ask_report(
    settings: Settings,
    name: Annotated[str, typer.Argument(metavar="TENANT")],
    since: Since = None,
    until: Until = None,
    public_keys: PublicKeys = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Write an incident notice for one tenant, in Markdown. The notice names no other tenant."""
    period = parse_period(since, until, now_ms())

    def report(inquiry: Inquiry) -> Answer:
        with inquiry.database.read() as connection:  # an earlier format let two such names exist
            if other := lookalike(name, set(connection.scalars(select(tenants.c.name))) - {name}):
                print(f"Warning: there is a tenant {other!r}, of whom this notice says nothing.", file=sys.stderr)
        return tenant.report(inquiry, period, name)

    _ask(settings, as_json, lambda answer: print(notice.markdown(answer), end=""), report, public_keys, ray)


@audit.command("sql")
@with_settings()
def ask_sql(
    settings: Settings,
    query: str,
    timeout: Annotated[float, typer.Option(min=0.001, max=86_400, help="In seconds.")] = 30,
    limit: Annotated[int, typer.Option(min=1, max=2**31 - 2, help="Return at most this many rows.")] = 100_000,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Run read-only SQL over the views page_events, responses, exposures and admin_actions."""
    show = _csv_or(answers.show_rows, spreadsheet.as_csv, as_csv=as_csv, as_json=as_json)
    _ask(settings, as_json, show, lambda i: sql.run_sql(i, query, timeout, limit))
