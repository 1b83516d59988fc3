"""Waypoints: the places in a chain group from which replay can start, other than its beginning.

Each archived segment begins at one, and replay stores one in the database now and then. They are only shortcuts, and
need no trust: see parallel.py. The exception is the end of what has expired, whose state an act has signed.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from pydantic import TypeAdapter
from sqlalchemy import Connection, delete, insert, select

from tenure.engine.audit.archive.catalog import Segment
from tenure.engine.audit.archive.folder import ArchiveFolder
from tenure.engine.audit.archive.formats import RecordsFile
from tenure.engine.audit.errors import DamagedFile
from tenure.engine.audit.log import control
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.records.actions import Action
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.replay.results import waypoints

SEGMENT_RECORDS = 250_000  # about how many records lie between two waypoints, and in a full segment

_HEADS = TypeAdapter(list[Head])


class Waypoint(NamedTuple):
    heads: list[Head]
    state: str  # a ReplayState, as JSON

    @property
    def records(self) -> int:
        return records_in(self.heads)


class Remainder(Action, frozen=True):
    """What the control chain keeps of an expired segment, so that its leaks and its taint are not forgotten."""

    kind = "expiry_remainder"
    findings: str  # all that were not clean, as JSON
    state: str | None  # at the segment's end. None if the next segment expired at the same time.

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps([self.findings, self.state]).encode()).hexdigest()


def records_in(heads: Sequence[Head]) -> int:
    return sum(head.seq for head in heads if type(head.seq) is int)


def is_due(before: Sequence[Head], after: Sequence[Head]) -> bool:
    """Whether replay should leave a waypoint, having moved from `before` to `after`."""
    return records_in(before) // SEGMENT_RECORDS < records_in(after) // SEGMENT_RECORDS


def save_waypoint(connection: Connection, lead: int, waypoint: Waypoint) -> None:
    connection.execute(delete(waypoints).where(waypoints.c.chain == lead, waypoints.c.records == waypoint.records))
    connection.execute(insert(waypoints).values((lead, waypoint.records, json.dumps(waypoint.heads), waypoint.state)))


def stored_waypoints(database: Database, lead: int, after: int) -> Iterator[Waypoint]:
    """Reads one at a time, since each holds a whole state."""
    while True:
        later = select(waypoints).where(waypoints.c.chain == lead, waypoints.c.records > after)
        with database.read() as connection:
            row = connection.execute(later.order_by(waypoints.c.records).limit(1)).first()
        if not row or type(after := row.records) is not int:
            return
        with suppress(ValueError):
            yield Waypoint(_HEADS.validate_json(row.heads), row.state)


def archived_waypoints(segments: Sequence[Segment], folder: ArchiveFolder) -> Iterator[Waypoint]:
    """Where each of a group's retained segments begins, and where the last one ends."""
    for segment in segments:
        if not segment.remainder:
            with suppress(DamagedFile):  # the survey names the file
                file = RecordsFile(folder.read(segment.records))
                yield Waypoint(segments[segment.number - 1].heads if segment.number else [], file.document("start"))
                if segment is segments[-1]:
                    yield Waypoint(segment.heads, file.document("end"))


def read_remainders(connection: Connection) -> dict[str, Remainder]:
    """By digest, which is how a signed act names one."""
    return {entry.detail.digest: entry.detail for entry in control.entries(connection, Remainder)}
