"""tenure audit: forensic queries on the audit log."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from sqlalchemy import select

from tenure.engine.audit import questions
from tenure.engine.audit.control import tenants
from tenure.engine.audit.proving import notice_signer
from tenure.engine.audit.questions import Answer, Inquiry, Verdict
from tenure.engine.audit.records.lookalikes import lookalike
from tenure.gateway.reports import signed_notice, spreadsheet
from tenure.ops.commands import answers
from tenure.ops.commands.access import inquiring
from tenure.ops.commands.flags import AsJson, Commands, During, PublicKeys, Ray
from tenure.ops.commands.printing import print_json
from tenure.ops.settings import BadSettings, Settings

audit = Commands("Query the audit log. Exit status 1 means that the evidence is incomplete.", settings=["witness"])

AsCsv = Annotated[bool, typer.Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")]
Tenant = Annotated[str, typer.Argument(metavar="TENANT")]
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


@audit.add("affected")
def ask_affected(
    settings: Settings,
    period: During,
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
    show = _csv_or(answers.show_affected, spreadsheet.affected_csv, as_csv=as_csv, as_json=as_json)
    _ask(settings, as_json, show, lambda i: questions.affected(i, period, model, name, rebuild), public_keys, ray)


@audit.add("find")
def ask_find(
    settings: Settings,
    period: During,
    name: Annotated[str | None, typer.Option("--tenant")] = None,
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
    show = _csv_or(answers.show_found, spreadsheet.found_csv, as_csv=as_csv, as_json=as_json)
    filters = name, user, key_id, trace_id, verdict, limit, model, with_readers
    _ask(settings, as_json, show, lambda i: questions.find(i, period, *filters))


@audit.add("request")
def ask_request(settings: Settings, request_id: str, as_json: AsJson = False) -> None:
    """Show one request's verdict, its timeline, the pages that it read, and who had written them."""
    _ask(settings, as_json, answers.show_request, lambda i: questions.request(i, request_id))


@audit.add("page")
def ask_page(settings: Settings, worker: str, page: int, period: During, as_json: AsJson = False) -> None:
    """Show who held a page, when, and whether it was scrubbed in between."""
    _ask(settings, as_json, answers.show_page, lambda i: questions.page(i, period, worker, page))


@audit.add("reached")
def ask_reached(settings: Settings, name: Tenant, period: During, as_json: AsJson = False) -> None:
    """Show which of a tenant's requests, and which of their tokens, reached another tenant."""
    _ask(settings, as_json, answers.show_reached, lambda i: questions.reached(i, period, name))


@audit.add("report")
def ask_report(
    settings: Settings,
    name: Tenant,
    period: During,
    public_keys: PublicKeys = None,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Write a signed incident notice for one tenant, in Markdown. The notice names no other tenant."""
    with inquiring(settings, public_keys, ray) as inquiry:
        with inquiry.database.read() as connection:  # an earlier format let two such names exist
            if other := lookalike(name, set(connection.scalars(select(tenants.c.name))) - {name}):
                print(f"Warning: there is a tenant {other!r}, of whom this notice says nothing.", file=sys.stderr)
        report, sign = questions.report(inquiry, period, name), notice_signer(inquiry)
    if as_json:
        print_json(signed_notice.as_json(report, sign))
    else:
        print(signed_notice.as_markdown(report, sign), end="")
    raise typer.Exit(not report["complete"])


@audit.add("sql")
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
    _ask(settings, as_json, show, lambda i: questions.run_sql(i, query, timeout, limit))
