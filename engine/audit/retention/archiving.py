"""Cuts the old part of each chain group into segments, seals them, and moves them into the archive.

Each segment goes through these steps, and a run that is killed between any two is finished by the next:

1. Replay verifies the segment, and its files are written under pending names.
2. A signed act in the control chain names the files. From that commit on, the segment is read from the archive.
3. The files get their own names.
4. They are read back, and only then are the segment's rows deleted from the database.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from sqlalchemy import Connection, func, insert, select, text

from tenure.engine.audit.archive import formats
from tenure.engine.audit.archive.catalog import File, Segment
from tenure.engine.audit.evidence.removals import kept_digest
from tenure.engine.audit.evidence.survey import Survey
from tenure.engine.audit.log.store import read_rows
from tenure.engine.audit.log.tables import ARCHIVED_TABLES, TABLES, archived, links, outcomes, pages, stored_requests
from tenure.engine.audit.replay import results, waypoints
from tenure.engine.audit.replay.chain_group import ChainGroup, group_of
from tenure.engine.audit.replay.follower import Follower
from tenure.engine.audit.replay.provenance import Findings
from tenure.engine.audit.replay.state import Verdict
from tenure.engine.audit.replay.stored import dump_findings, dump_state, parse_state
from tenure.engine.audit.replay.waypoints import Waypoint
from tenure.engine.audit.retention.keeper import Keeper, Removed

_EVENTS = text(f"""
    SELECT {", ".join(formats.EVENT_COLUMNS)} FROM page_events WHERE boot = :chain AND seq > :after AND seq <= :through
""")
_REQUEST_NUMBER_BITS = 36  # the rest of a request's key is the chain of the gateway that took it


class _Damaged(Exception):
    pass


class _Sealed(NamedTuple):
    segment: Segment
    events: bytes
    records: bytes


def archive(keeper: Keeper, before: int) -> Removed:
    """Archives the records from before that time, as far as they are signed and their requests have finished."""
    keeper.require("INSERT", archived)
    done = Removed()
    found, damage = keeper.inspect()
    for lead in sorted({standing.lead for standing in found.chains.values() if standing.lead}):
        if done.note_damage(found, damage, lead):
            continue
        try:
            done.segments += _archive_group(keeper, found, lead, before)
        except _Damaged as error:
            done.problems.append(str(error))
    return done


def _archive_group(keeper: Keeper, found: Survey, lead: int, before: int) -> Iterator[Segment]:
    database, earlier = keeper.database, found.catalog.groups.get(lead, [])
    previous = earlier[-1] if earlier else None
    with database.read() as connection:
        limits = _limits(connection, found, lead, previous.ends if previous else {}, before)
    if all(end <= (previous.ends.get(chain, 0) if previous else 0) for chain, end in limits.ends.items()):
        return
    follower = Follower({}, previous.heads, parse_state(keeper.end_state(previous))) if previous else Follower({})
    while True:
        with database.read() as connection:  # one view of the log, so the rows that are copied are those that verified
            sealed = _seal(connection, follower, limits, previous.number + 1 if previous else 0, keeper.shown_location)
        if not sealed:
            return
        previous = sealed.segment
        keeper.note_location()
        keeper.folder.write_pending(previous.events, sealed.events)
        keeper.folder.write_pending(previous.records, sealed.records)
        with keeper.change() as change:
            keeper.sign(change, previous)
            change.connection.execute(insert(archived).values([(c, through) for c, _, through in previous.ranges]))
        keeper.settle([previous])
        yield previous


def _limits(connection: Connection, found: Survey, lead: int, done: Mapping[int, int], before: int) -> ChainGroup:
    """How far each chain may be archived.

    A running request's records stay, because the rows that page_events shows for its last page may still change.
    """
    group, cursor = group_of(connection, lead), results.read_cursor(connection, lead)
    if not cursor or all(done.get(chain, 0) >= end for chain, end in group.ends.items()):
        return ChainGroup(dict.fromkeys(group.ends, 0))
    last = {}
    for chain in group.ends:
        standing = found.standing(chain)
        is_closed = bool(standing.registration and standing.registration.end)
        last[chain] = min(cursor.ends.get(chain, 0), group.ends[chain] if is_closed else standing.signed_through)
        for table in TABLES.values():
            newer = select(table.c.seq).where(table.c.chain == chain, table.c.seq > done.get(chain, 0))
            if first := connection.scalar(newer.where(table.c.time >= before).order_by(table.c.seq).limit(1)):
                last[chain] = min(last[chain], first - 1)
    running = [request for request, _ in parse_state(results.read_state(connection, lead)).running]
    for table in (stored_requests, pages):
        firsts = select(table.c.chain, func.min(table.c.seq)).where(table.c.request.in_(running))
        for chain, first in connection.execute(firsts.group_by(table.c.chain)):
            last[chain] = min(last.get(chain, 0), first - 1)
    ends = {chain: _last_whole_link(connection, chain, last[chain]) for chain in group.ends}
    return ChainGroup(ends, growing=frozenset(ends))  # so a record waits if it comes after one beyond these limits


def _last_whole_link(connection: Connection, chain: int, seq: int) -> int:
    within = select(links.c.last_seq).where(links.c.chain == chain, links.c.first_seq <= seq, links.c.last_seq <= seq)
    return connection.scalar(within.order_by(links.c.first_seq.desc()).limit(1)) or 0


def _seal(
    connection: Connection, follower: Follower, limits: ChainGroup, number: int, location: str | None
) -> _Sealed | None:
    """Replays the next segment, and makes its files. Returns None if no record is left within the limits."""
    start = Waypoint(sorted(follower.heads.values()), dump_state(follower.state))
    findings: Findings = []
    while waypoints.records_in(list(follower.heads.values())) - start.records < waypoints.SEGMENT_RECORDS:
        if (more := follower.advance(connection, limits)) is None:
            break
        findings += [(request, response) for request, response in more if response.verdict is not Verdict.CLEAN]
    if follower.problems:
        raise _Damaged(follower.problems[0])
    heads, begun = sorted(follower.heads.values()), {head.chain: head.seq for head in start.heads}
    ranges = [(chain, begun.get(chain, 0), seq) for chain, seq, _ in heads if seq > begun.get(chain, 0)]
    if not ranges:
        return None

    tables = {
        table.name: formats.records_table(
            table.c.keys(), (rows for span in ranges for rows in read_rows(connection, table, *span))
        )
        for table in ARCHIVED_TABLES
    }
    documents = {"start": start.state, "end": dump_state(follower.state), "findings": dump_findings(findings)}
    records, events = formats.pack_records(tables, documents), formats.events_table(_events(connection, ranges))
    content = formats.to_parquet(events.sort_by([(name, "ascending") for name in ("boot", "seq", "page")]))

    name, (first_time, last_time) = f"{limits.lead}-{number}", _times(connection, ranges)
    ended = select(func.max(outcomes.c.time)).where(outcomes.c.request.in_(list(follower.state.responses)))
    segment = Segment(
        name=name,
        lead=limits.lead,
        number=number,
        after={chain: after for chain, after, _ in ranges},
        heads=heads,
        first_time=first_time,
        last_time=last_time,
        until=max(last_time, connection.scalar(ended) or 0) + 1,
        requests=_key_ranges(key for (key,) in formats.rows_of(tables[pages.name].select(["request"]))),
        page_events=len(events),
        kept=kept_digest(connection, ranges),
        events=File.of(name, ".parquet", content),
        records=File.of(name, ".zip", records),
        location=location,
        remainder=None,
    )
    return _Sealed(segment, content, records)


def _events(connection: Connection, ranges: Iterable[tuple[int, int, int]]) -> Iterator[formats.Rows]:
    for chain, after, through in ranges:
        span = {"chain": chain, "after": after, "through": through}
        yield from connection.execute(_EVENTS, span).partitions(20_000)


def _times(connection: Connection, ranges: Iterable[tuple[int, int, int]]) -> tuple[int, int]:
    """The earliest and the latest time of any record. A request began a little before it was recorded."""
    times: list[int | None] = []
    for chain, after, through in ranges:
        for table in TABLES.values():
            earliest = func.min(table.c.started if table is stored_requests else table.c.time)
            within = table.c.chain == chain, table.c.seq > after, table.c.seq <= through
            times += connection.execute(select(earliest, func.max(table.c.time)).where(*within)).one()
    known = [time for time in times if time is not None]
    return min(known), max(known)


def _key_ranges(requests: Iterable[int]) -> list[tuple[int, int]]:
    """One range for each gateway, since a gateway numbers its requests in order."""
    ranges: dict[int, tuple[int, int]] = {}
    for key in sorted(set(requests)):
        gateway = key >> _REQUEST_NUMBER_BITS
        ranges[gateway] = ranges.get(gateway, (key, key))[0], key
    return list(ranges.values())
