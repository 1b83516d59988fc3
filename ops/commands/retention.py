"""The commands of `tenure audit` that archive, expire, hold and export the log."""

import json
import sys
from collections.abc import Sequence
from enum import StrEnum
from typing import Annotated

import typer

from tenure.engine.audit import control, custody, questions
from tenure.engine.audit.custody import Segment
from tenure.engine.audit.questions import as_ocsf
from tenure.engine.audit.times.clock import iso, now_ms
from tenure.engine.audit.times.parsing import moment, require_one_reading
from tenure.ops.commands.access import changing, reading
from tenure.ops.commands.flags import AsJson, Commands, Since, Until
from tenure.ops.commands.printing import print_fields, print_json, print_list, print_result, printable
from tenure.ops.host import actor
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import home_of
from tenure.ops.storage.inquiries import open_inquiry, open_keeper
from tenure.ops.storage.opening import readable

retention = Commands()

Before = Annotated[str, typer.Option(metavar="TIME", help="A date, a time (UTC unless it has a zone), or an age: 30d.")]


class Format(StrEnum):
    JSONL = "jsonl"
    OCSF = "ocsf"


@retention.add()
def archive(settings: Settings, before: Before, as_json: AsJson = False) -> None:
    """Move the page events from before a time into Parquet files. Every answer stays the same."""
    time = moment(before, now_ms())
    with open_keeper(settings, actor()) as keeper:
        done = custody.archive(keeper, time)
        reason = custody.give_back(keeper.database)
        location = keeper.folder.location
    _report("Archived", done.segments, done.problems, [reason] if reason else [], as_json, archive=location)


@retention.add()
def expire(
    settings: Settings,
    before: Before,
    yes: Annotated[bool, typer.Option("--yes", help="Really delete. Without it, nothing is changed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Delete the archived segments from before a time, for good. Nobody can be cleared for their time afterwards."""
    require_one_reading(before, "before")
    time = moment(before, now_ms())
    with open_keeper(settings, actor()) as keeper:
        done = custody.expire(keeper, time, dry_run=not yes)
        location = keeper.folder.location
    if not yes:
        raise BadSettings(f"Nothing was deleted. With --yes, this would delete {_summary(done.segments)}, for good.")
    held = [f"The legal hold {name!r} keeps segments that were due." for name in sorted(done.holds)]
    hint = ["Only whole segments expire, once `tenure audit archive` has made them."]
    notes = [] if done.segments or held or done.problems else hint
    _report("Deleted", done.segments, done.problems + held, notes, as_json, archive=location, holds=sorted(done.holds))


@retention.add()
def segments(settings: Settings, as_json: AsJson = False) -> None:
    """List the segments that have been archived, and those that have expired since."""
    with readable(settings) as (database, _), database.read() as connection:
        catalog, folder = home_of(settings, database).archive.open(connection)
    listed = [segment.shown() for segment in catalog.segments]
    hint = "There are no segments. `tenure audit archive` makes them."
    print_list("segments", listed, as_json, hint, archive=folder.location)


@retention.add()
def hold(
    settings: Settings,
    name: str,
    since: Since = None,
    until: Until = None,
    reason: Annotated[str, typer.Option(help="A reason to record in the audit log. It cannot be erased.")] = "",
    as_json: AsJson = False,
) -> None:
    """Place a legal hold. Until it is released, no part of its period expires, and no tenant is erased."""
    with changing(settings, create=False) as change:
        placed = control.place_hold(change, name, since=since, until=until, reason=reason)
    print_fields(placed.shown(), as_json)


@retention.add()
def release_hold(settings: Settings, name: str, as_json: AsJson = False) -> None:
    """Release a legal hold."""
    with changing(settings, create=False) as change:
        control.release_hold(change, name)
    print_result({"name": name, "released": True}, as_json, f"The hold {name} is released.")


@retention.add("holds")
def list_holds(settings: Settings, as_json: AsJson = False) -> None:
    """List the legal holds that stand."""
    with reading(settings) as connection:
        listed = [each.shown() for each in control.active_holds(connection).values()]
    print_list("holds", listed, as_json, "There are no holds. `tenure audit hold` places one.")


@retention.add()
def export(
    settings: Settings,
    form: Annotated[Format, typer.Option("--format", case_sensitive=False)] = Format.JSONL,
    after: Annotated[str | None, typer.Option(metavar="CURSOR", help="The cursor of the last event you have.")] = None,
    follow: Annotated[bool, typer.Option("--follow", help="Keep printing events as they come.")] = False,
) -> None:
    """Print responses, findings and admin actions for a SIEM, one JSON event a line."""

    def send(events: list[questions.Answer]) -> None:
        for event in events:  # one write for each line, so a kill leaves no part of a line in a pipe
            print(json.dumps(as_ocsf(event) if form is Format.OCSF else event) + "\n", end="", flush=True)

    def warn(problem: str) -> None:
        print(f"The audit log is damaged. {printable(problem)}", file=sys.stderr)

    with open_inquiry(settings, actor()) as inquiry:
        if follow and inquiry.original:
            raise BadSettings(f"{inquiry.caveats[0].partition(',')[0]}, so it cannot be followed.")
        is_sound = questions.export(inquiry, after or None, send, warn, follow)
    raise typer.Exit(not is_sound)


def _summary(done: Sequence[Segment]) -> str:
    if not done:
        return "no segments"
    events, size = sum(s.page_events for s in done), sum(s.events.size + s.records.size for s in done)
    period = f"from {iso(min(s.first_time for s in done))} through {iso(max(s.last_time for s in done))}"
    return f"{len(done)} segment{'s' * (len(done) > 1)} with {events:,} page events ({size / 1e6:,.2f} MB), {period}"


def _report(
    verb: str, done: Sequence[Segment], problems: list[str], notes: list[str], as_json: bool, **more: object
) -> None:
    if as_json:
        counts = {"segments": len(done), "page_events": sum(segment.page_events for segment in done)}
        print_json({"ok": not problems, **counts, **more, "problems": problems, "notes": notes})
    else:
        print(f"{verb} {_summary(done)}. The archive is {more['archive']}.", *notes, sep="\n")
        if problems:
            print("Some of the log was left as it is:", *map(printable, problems), sep="\n  ", file=sys.stderr)
    raise typer.Exit(bool(problems))
