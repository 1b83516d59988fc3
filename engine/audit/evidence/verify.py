"""Checks everything, and believes nothing that is stored: every link, every checkpoint, every verdict."""

import heapq
import itertools
import tempfile
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from sqlalchemy import URL, Connection, TableClause, select, text

from tenure.engine.audit.database import Database
from tenure.engine.audit.evidence.survey import Survey
from tenure.engine.audit.replay import results
from tenure.engine.audit.replay.catch_up import doubts_of
from tenure.engine.audit.replay.circle import circle_of
from tenure.engine.audit.replay.follower import Follower
from tenure.engine.audit.tables import requests
from tenure.migrations import schema

_MOST_DIFFERENCES = 100


def verify(database: Database, found: Survey) -> tuple[int, list[str]]:
    """Returns the number of records and the problems. `found` is a thorough survey."""
    records, problems = 0, list(found.problems)
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Database(URL.create("sqlite", database=f"{folder}/scratch.db"))) as scratch,
        scratch.write() as fresh,
        database.read() as stored,
    ):
        schema.upgrade(fresh)
        problems += _altered_definitions(stored, fresh)
        cursors, damaged, running, unread = results.read_cursors(stored), set(), set[int](), set(found.chains)
        while unread:
            circle = circle_of(stored, min(unread))
            unread -= circle.ends.keys()
            cursor = cursors.get(circle.lead)
            follower, judged = Follower(doubts_of(cursor)), circle._replace(ends=cursor.ends if cursor else {})
            while (findings := follower.advance(stored, judged)) is not None:
                results.save_findings(fresh, circle.lead, findings)
            if len(circle.ends) > 1:  # their verdicts so far depend on how the chains were interleaved
                running |= follower.state.responses.keys()
            while follower.advance(stored, circle) is not None:
                pass
            records += sum(head.seq for head in follower.heads.values())
            surveyed = [problem for chain in circle.ends for problem in found.standing(chain).problems]
            if faults := follower.problems + follower.waits + surveyed:
                problems += faults
                damaged.add(circle.lead)  # its verdicts may differ too, which would say nothing new

        for table, noun in ((results.verdicts, "verdict"), (results.exposures, "list of sources")):
            differing = (request for request in _differing(stored, fresh, table, damaged) if request not in running)
            for request in itertools.islice(differing, _MOST_DIFFERENCES):
                name = stored.scalar(select(requests.c.request_id).where(requests.c.request == request)) or request
                problems.append(
                    f"The stored {noun} of {name} is not what the log gives. `affected --rebuild` restores it."
                )
    return records, problems


def _differing(stored: Connection, fresh: Connection, table: TableClause, damaged: set[int]) -> Iterator[int]:
    query = select(table).where(table.c.chain.not_in(damaged)).order_by(table.c.request)

    def rows(connection: Connection, side: int) -> Iterator[tuple[Any, int, tuple[Any, ...]]]:
        for row in connection.execute(query, execution_options={"yield_per": 10_000}):
            yield row.request, side, tuple(row)

    merged = heapq.merge(rows(stored, 0), rows(fresh, 1), key=lambda item: item[0])
    for request, group in itertools.groupby(merged, key=lambda item: item[0]):
        sides: tuple[set[object], set[object]] = set(), set()
        for _, side, row in group:
            sides[side].add(row)
        if sides[0] != sides[1]:
            yield request


def _altered_definitions(stored: Connection, fresh: Connection) -> Iterator[str]:
    """A sound log could still be shown falsely."""
    queries = {f"table {name}": f"SELECT * FROM {name}" for name in ("page_kinds", "run_offsets")}
    if stored.dialect.name == "sqlite":
        for (view,) in fresh.execute(text("SELECT name FROM sqlite_master WHERE type = 'view'")):
            queries[f"view {view}"] = f"SELECT sql FROM sqlite_master WHERE name = '{view}'"
    for name, query in queries.items():
        if set(map(tuple, stored.execute(text(query)))) != set(map(tuple, fresh.execute(text(query)))):
            yield f"The {name} is not as Tenure defines it, so SQL queries may be misled."
