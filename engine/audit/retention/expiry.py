"""Deletes archived segments for good. The act is committed first, so a run that is killed leaves only spare files."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sqlalchemy import delete, insert, select

from tenure.engine.audit.archive.catalog import Segment
from tenure.engine.audit.archive.formats import RecordsFile
from tenure.engine.audit.errors import DamagedFile
from tenure.engine.audit.evidence.removals import kept_digest
from tenure.engine.audit.log.control import Change
from tenure.engine.audit.log.tables import expired, notes, stored_requests
from tenure.engine.audit.records.actions import SegmentExpired
from tenure.engine.audit.records.notes import SealedBinding
from tenure.engine.audit.replay.results import verdicts
from tenure.engine.audit.replay.waypoints import Remainder
from tenure.engine.audit.retention.holds import active_holds
from tenure.engine.audit.retention.keeper import Keeper, Removed

_SEGMENTS_AT_ONCE = 10  # a server's commits wait for each transaction


def expire(keeper: Keeper, before: int, *, dry_run: bool = False) -> Removed:
    """Expires each group's oldest segments, as long as all of their records are from before that time."""
    keeper.require("INSERT", expired)
    keeper.require("DELETE", notes)
    done = Removed()
    found, damage = keeper.inspect()
    for lead, segments in found.catalog.groups.items():
        # A segment that expired under format 2 still has its bindings, and expires once more to lose them.
        retained = (segment for segment in segments if segment.has_bindings)
        due = list(itertools.takewhile(lambda segment: segment.last_time < before, retained))
        if due and done.note_damage(found, damage, lead):  # expiry would hide the damage
            continue
        try:
            for segment in _expire_in_order(keeper, due, done.holds, dry_run):
                done.segments += [] if segment.remainder else [segment]
        except DamagedFile as error:  # an edit that keeps the file's size shows only when the file is read
            done.problems.append(f"Chain {lead}: {error}.")
    keeper.settle()
    return done


class _Expiry(NamedTuple):
    """What is to be kept of a segment. It is worked out before the transaction, for which a server's commits wait."""

    segment: Segment
    file: RecordsFile | None  # None if only its bindings are left
    kept: str

    @classmethod
    def of(cls, keeper: Keeper, segment: Segment) -> "_Expiry":
        with keeper.database.read() as connection:
            if kept_digest(connection, segment.ranges) != segment.kept:  # signing a new digest would hide this
                raise DamagedFile(f"a record that stayed in the database from segment {segment.name} was altered")
            kept = kept_digest(connection, segment.ranges, bindings=False)
        if segment.remainder:
            return cls(segment, None, kept)
        keeper.folder.read(segment.events)
        return cls(segment, RecordsFile(keeper.folder.read(segment.records)), kept)

    def commit(self, keeper: Keeper, change: Change, *, is_last: bool) -> None:
        segment, connection, digest = self.segment, change.connection, self.segment.remainder or ""
        if self.file:
            remainder = Remainder(self.file.document("findings"), self.file.document("end") if is_last else None)
            change.record(remainder)
            connection.execute(insert(expired).values([(chain, through) for chain, _, through in segment.ranges]))
            digest = remainder.digest
        keeper.sign(change, SegmentExpired(segment.name, digest, self.kept))
        for chain, after, through in segment.ranges:
            began = stored_requests.c.chain == chain, stored_requests.c.seq.between(after + 1, through)
            its_own = verdicts.c.request.in_(select(stored_requests.c.request).where(*began))
            connection.execute(delete(verdicts).where(its_own, verdicts.c.verdict == "clean"))
            noted = notes.c.chain == chain, notes.c.seq.between(after + 1, through)
            connection.execute(delete(notes).where(*noted, notes.c.kind == SealedBinding.kind))


def _expire_in_order(keeper: Keeper, due: Sequence[Segment], stopped_by: set[str], dry_run: bool) -> Iterator[Segment]:
    for start in range(0, len(due), _SEGMENTS_AT_ONCE):
        batch = due[start : start + _SEGMENTS_AT_ONCE]
        expiries = [] if dry_run else [_Expiry.of(keeper, segment) for segment in batch]
        with keeper.change() as change:  # the holds are read here, so one that was just placed is not missed
            holds = active_holds(change.connection).values()
            in_the_way = [{hold.name for hold in holds if hold.period.within(each.period)} for each in batch]
            free = next((index for index, names in enumerate(in_the_way) if names), len(batch))
            for number, expiry in enumerate(expiries[:free], 1):
                expiry.commit(keeper, change, is_last=number == free)
        yield from batch[:free]
        if free < len(batch):
            stopped_by.update(*in_the_way)
            return
