"""Replay's tables: for each chain group, a cursor with its position in each chain, and the findings up to there."""

import functools
import heapq
import itertools
import json
import sqlite3
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, Connection, Select, TableClause, select

from tenure.engine.audit.log.store import insert_rows
from tenure.engine.audit.log.tables import stored_requests
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.records.older import current_tally
from tenure.engine.audit.replay.provenance import Findings
from tenure.engine.audit.replay.state import RANK
from tenure.migrations import schema

_CURSOR_COLUMNS = "chain", "heads", "basis", "tally", "problems", "clean", "signature", "state"
cursors = sa.table("replay_cursors", *map(sa.column, _CURSOR_COLUMNS))
verdicts = sa.table("replay_verdicts", *map(sa.column, ("request", "chain", "verdict", "borrowed", "dedicated")))
EXPOSURE_COLUMNS = "request", "source", "chain", "slots", "direct", "tokens"
# Where the source is an adapter, no request has its key, and two more columns give its digest and its owner.
exposures = sa.table("replay_exposures", *map(sa.column, (*EXPOSURE_COLUMNS, "adapter", "adapter_tenant")))
waypoints = sa.table("replay_waypoints", *map(sa.column, ("chain", "records", "heads", "state")))
DERIVED = cursors, verdicts, exposures, waypoints

UNCLEAN = verdicts.c.verdict != sa.literal_column("'clean'")  # spelled like the partial index, so that it is used
FINDINGS = "exposed", "crossed", "blank"  # the verdicts which say that something went wrong

_ROWS_AT_ONCE = 500
_RANKS = " ".join(f"WHEN '{verdict}' THEN {rank}" for verdict, rank in RANK.items())

# Later facts can only make a finding worse.
_SAVE_VERDICT = sa.text(f"""
    INSERT INTO replay_verdicts (request, chain, verdict, borrowed, dedicated)
    VALUES (:request, :chain, :verdict, :borrowed, :dedicated)
    ON CONFLICT (request) DO UPDATE
    SET chain = excluded.chain, verdict = excluded.verdict,
        borrowed = COALESCE(excluded.borrowed, replay_verdicts.borrowed),
        dedicated = CASE replay_verdicts.dedicated WHEN 0 THEN 0
                    ELSE COALESCE(excluded.dedicated, replay_verdicts.dedicated) END
    WHERE CASE excluded.verdict {_RANKS} END <= CASE replay_verdicts.verdict {_RANKS} END
""")
_SAVE_EXPOSURE = sa.text("""
    INSERT INTO replay_exposures (request, source, chain, slots, direct, tokens, adapter, adapter_tenant)
    VALUES (:request, :source, :chain, :slots, :direct, :tokens, :adapter, :adapter_tenant)
    ON CONFLICT (request, source) DO UPDATE
    SET chain = excluded.chain, slots = excluded.slots, direct = excluded.direct, tokens = excluded.tokens
    WHERE excluded.slots >= replay_exposures.slots
""")


class Tally(NamedTuple):
    """Sums up a group's stored findings. The clean verdicts are left out, which keeps it cheap."""

    verdicts: dict[str, int]
    unjudged: int  # responses that may have read slots whose writer is unknown, whatever their verdict
    digest: str  # a hash of the findings, and of the records that give their tenants and times


class Cursor(NamedTuple):
    lead: int
    heads: list[Head]
    basis: str  # all that the results depend on besides the records. If it changes, they are rebuilt.
    tally: Tally | None  # of the findings as replay left them. None if an earlier release stored it in another form.
    problems: list[str]
    clean: int
    signature: str | None = None

    @property
    def ends(self) -> dict[int, int]:
        return {head.chain: head.seq for head in self.heads}

    @property
    def verdicts(self) -> dict[str, int]:
        return (self.tally.verdicts if self.tally else {}) | {"clean": self.clean}


_CURSOR = TypeAdapter(Cursor)
_EVERY_CURSOR = select(*list(cursors.c)[:-1])  # without its state, which may be large
_ONE_CURSOR = _EVERY_CURSOR.where(cursors.c.chain == sa.bindparam("lead"))


def read_cursor(connection: Connection, lead: int) -> Cursor | None:
    return _parsed(connection.execute(_ONE_CURSOR, {"lead": lead})).get(lead)


def read_cursors(connection: Connection) -> dict[int, Cursor]:
    return _parsed(connection.execute(_EVERY_CURSOR))


def _parsed(rows: Iterable[Sequence[Any]]) -> dict[int, Cursor]:
    """A cursor that cannot be parsed is left out, so its group is replayed from the start."""
    found = {}
    for lead, heads, basis, tally, problems, *rest in rows:
        with suppress(TypeError, ValueError):
            fields = json.loads(heads), basis, current_tally(json.loads(tally)), json.loads(problems)
            found[lead] = _CURSOR.validate_python((lead, *fields, *rest))
    return found


def read_state(connection: Connection, chain: int) -> str:
    return str(connection.scalar(select(cursors.c.state).where(cursors.c.chain == chain)))


def forget(connection: Connection, chain: int) -> None:
    for results in DERIVED:
        connection.execute(sa.delete(results).where(results.c.chain == chain))


def save_cursor(connection: Connection, cursor: Cursor, state: str) -> None:
    lead, heads, basis, tally, problems, *rest = cursor
    texts = json.dumps(heads), basis, json.dumps(tally and tally._asdict()), json.dumps(problems)
    connection.execute(sa.delete(cursors).where(cursors.c.chain == lead))
    connection.execute(sa.insert(cursors).values((lead, *texts, *rest, state)))


def save_findings(connection: Connection, chain: int, findings: Findings) -> None:
    if rows := [
        {"request": key, "chain": chain, "verdict": response.verdict.value}
        | {"borrowed": json.dumps(response.borrowed, sort_keys=True) if response.borrowed else None}
        | {"dedicated": None if response.dedicated is None else int(response.dedicated)}
        for key, response in findings
    ]:
        connection.execute(_SAVE_VERDICT, rows)
    if rows := [
        {"request": key, "source": source, "chain": chain, "direct": int(exposure.direct)}
        | {"slots": sum(end - start for start, end in exposure.slots)}
        | {"tokens": json.dumps([[start, end - 1] for start, end in exposure.tokens])}
        | {"adapter": exposure.adapter, "adapter_tenant": exposure.owner}
        for key, response in findings
        for source, exposure in response.exposures.items()
    ]:
        connection.execute(_SAVE_EXPOSURE, rows)


@contextmanager
def scratch() -> Iterator[Connection]:
    """Empty tables to replay into. SQLite keeps them in memory, and in a nameless temporary file if they grow."""
    driver = sqlite3.connect("")
    driver.executescript(_empty_schema())
    with sa.create_engine("sqlite://", creator=lambda: driver, poolclass=sa.NullPool).connect() as connection:
        yield connection


@functools.cache
def _empty_schema() -> str:
    """Running this script is many times quicker than running the migrations again."""
    driver = sqlite3.connect(":memory:")
    with sa.create_engine("sqlite://", creator=lambda: driver, poolclass=sa.NullPool).begin() as connection:
        schema.upgrade(connection)
        return "\n".join(driver.iterdump())


def differing(stored: Connection, fresh: Connection, results: TableClause, which: ColumnElement[bool]) -> Iterator[int]:
    """The requests whose rows are not the same on both sides."""

    def rows(connection: Connection, side: int) -> Iterator[tuple[Any, int, tuple[Any, ...]]]:
        query = select(results).where(which).order_by(results.c.request)
        with connection.execute(query, execution_options={"yield_per": 10_000}) as found:
            yield from ((row.request, side, tuple(row)) for row in found if isinstance(row.request, int))

    merged = heapq.merge(rows(stored, 0), rows(fresh, 1), key=lambda item: item[0])
    for request, group in itertools.groupby(merged, key=lambda item: item[0]):
        sides: tuple[set[object], set[object]] = set(), set()
        for _, side, row in group:
            sides[side].add(row)
        if sides[0] != sides[1]:
            yield request


def copy_waypoints(fresh: Connection, stored: Connection, lead: int, after: int) -> None:
    """Replaces the group's waypoints by those beyond its first `after` records. Only those that differ are written."""
    places = select(waypoints.c.records, waypoints.c.heads, sa.func.length(waypoints.c.state))
    old, new = (set(map(tuple, side.execute(places.where(waypoints.c.chain == lead)))) for side in (stored, fresh))
    new = {place for place in new if place[0] > after}
    for records, *_ in old ^ new:
        stored.execute(sa.delete(waypoints).where(waypoints.c.chain == lead, waypoints.c.records == records))
    for records, *_ in new - old:
        row = fresh.execute(select(waypoints).where(waypoints.c.chain == lead, waypoints.c.records == records)).one()
        insert_rows(stored, waypoints, [tuple(row)])


def has_findings(connection: Connection, lead: int) -> bool:
    return connection.scalar(_findings_of(lead).with_only_columns(verdicts.c.request).limit(1)) is not None


def carry_findings(stored: Connection, fresh: Connection, lead: int) -> None:
    """Adds the group's stored findings to a rebuild's. Where both have one, the worse stays.

    One whose request is no longer in the log is left out: no answer could show it, and its key may be used again.
    """
    reads = select(exposures).where(exposures.c.chain == lead)
    for query, save in ((_findings_of(lead), _SAVE_VERDICT), (reads, _SAVE_EXPOSURE)):
        is_logged = sa.exists().where(stored_requests.c.request == query.selected_columns.request)
        if rows := [dict(row) for row in stored.execute(query.where(is_logged)).mappings()]:
            fresh.execute(save, rows)


def _findings_of(lead: int) -> Select[Any]:
    return select(verdicts).where(UNCLEAN, verdicts.c.verdict.in_(FINDINGS), verdicts.c.chain == lead)


def copy_findings(fresh: Connection, stored: Connection, requests: Collection[int]) -> None:
    """Replaces all that is stored about those requests."""
    keys = sorted(requests)
    for start, results in itertools.product(range(0, len(keys), _ROWS_AT_ONCE), (verdicts, exposures)):
        these = results.c.request.in_(keys[start : start + _ROWS_AT_ONCE])
        stored.execute(sa.delete(results).where(these))
        if rows := list(map(tuple, fresh.execute(select(results).where(these)))):
            insert_rows(stored, results, rows)
