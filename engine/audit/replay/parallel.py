"""Replays a long log in stretches, all at once, each from the waypoint at which it begins.

No waypoint is trusted. A stretch's result is used only if it began in the state that the stretch before it ended in.
Otherwise that stretch is replayed again, from there. So the result is always that of one replay from start to end.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import URL, Connection

from tenure.engine.audit.archive.catalog import Segment
from tenure.engine.audit.archive.reader import Archive
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.replay import results, waypoints
from tenure.engine.audit.replay.chain_group import ChainGroup
from tenure.engine.audit.replay.follower import Follower
from tenure.engine.audit.replay.provenance import Findings
from tenure.engine.audit.replay.state import ReplayState, are_equivalent
from tenure.engine.audit.replay.stored import dump_state, parse_findings, parse_state
from tenure.engine.audit.replay.waypoints import Waypoint

_LONGEST_STRETCH = 8  # in segments


class Stretch(NamedTuple):
    """All that another process or host needs to replay a part of a group."""

    database: URL
    archive: Archive | None
    doubts: Mapping[int, int]
    start: Waypoint
    end: ChainGroup


class Replayed(NamedTuple):
    findings: Findings
    waypoints: list[Waypoint]
    end: Waypoint
    problems: list[str]
    waits: list[str]


# Calls `replay_stretch` for each stretch, wherever it likes, and yields each stretch with its result, in order.
Spread = Callable[[Iterable[Stretch]], Iterator[tuple[Stretch, Replayed | None]]]


@dataclass(frozen=True)
class Source:
    """Where a log is, and how the work of replaying it is shared out."""

    database: Database
    archive: Archive | None = None
    spread: Spread | None = None  # None does it all in this process
    has_other_keys: bool = False  # whoever asks has pinned the keys to trust, in place of the log's own


def replay_stretch(stretch: Stretch) -> Replayed | None:
    """Returns None if the caller must replay the stretch itself.

    Either the waypoint's state is unusable, or the stretch is too long for all of its findings to be held in memory.
    """
    if sum(stretch.end.ends.values()) - stretch.start.records > _LONGEST_STRETCH * waypoints.SEGMENT_RECORDS:
        return None
    findings: Findings = []
    passed: list[Waypoint] = []
    with closing(Database(stretch.database)) as database:
        try:
            state = parse_state(stretch.start.state)
            follower = Follower(stretch.doubts, stretch.start.heads, state, archive=stretch.archive)
            _advance(database, follower, stretch.end, findings.extend, passed.append)
        except (LookupError, ValueError):  # the state may hold anything
            return None
    return Replayed(findings, passed, _waypoint_of(follower), follower.problems, follower.waits)


def replay_from_start(source: Source, group: ChainGroup, doubts: Mapping[int, int], fresh: Connection) -> Follower:
    """Replays all that is left of a group, up to its ends, and stores the findings and new waypoints in `fresh`."""
    follower = Follower(doubts, archive=source.archive)
    if source.archive:
        with source.database.read() as connection:
            segments = source.archive.open(connection)[0].groups.get(group.lead, [])
            if expired := [segment for segment in segments if segment.remainder]:
                _resume_after(connection, expired, follower, fresh)
    advance_to(source, follower, group, fresh)
    return follower


def advance_to(source: Source, follower: Follower, group: ChainGroup, fresh: Connection | None = None) -> None:
    """Moves the follower to the group's ends. Without `fresh`, the findings are dropped."""

    def save(findings: Findings) -> None:
        if fresh is not None:
            results.save_findings(fresh, group.lead, findings)

    def mark(waypoint: Waypoint) -> None:
        if fresh is not None:
            waypoints.save_waypoint(fresh, group.lead, waypoint)

    left = sum(group.ends.values()) - waypoints.records_in(list(follower.heads.values()))
    if not source.spread or left < 2 * waypoints.SEGMENT_RECORDS:  # too little to be worth starting processes
        _advance(source.database, follower, group, save, mark)
        return
    for stretch, replayed in source.spread(_stretches(source, follower, group)):
        if replayed and _stands_at(follower, stretch.start):
            save(replayed.findings)
            for waypoint in replayed.waypoints:
                mark(waypoint)
            follower.jump(replayed.end.heads, parse_state(replayed.end.state), replayed.problems)
            follower.waits = replayed.waits
        else:
            _advance(source.database, follower, stretch.end, save, mark)


def _advance(
    database: Database,
    follower: Follower,
    group: ChainGroup,
    save: Callable[[Findings], None],
    mark: Callable[[Waypoint], None],
) -> None:
    while True:  # a transaction for each batch, since a long one keeps SQLite's write-ahead file growing
        before = list(follower.heads.values())
        with database.read() as connection:
            findings = follower.advance(connection, group)
        if findings is None:
            return
        save(findings)
        if waypoints.is_due(before, list(follower.heads.values())):
            mark(_waypoint_of(follower))


def _stretches(source: Source, follower: Follower, group: ChainGroup) -> Iterator[Stretch]:
    archive, start = source.archive and source.archive.portable(), _waypoint_of(follower)
    for waypoint in _waypoints_of(source, group.lead):
        begun, ends = ({head.chain: head.seq for head in place.heads} for place in (start, waypoint))
        is_on_the_way = all(begun.get(chain, 0) <= ends.get(chain, 0) <= end for chain, end in group.ends.items())
        if is_on_the_way and waypoint.records - start.records >= waypoints.SEGMENT_RECORDS // 2:
            # A record that comes after one beyond these ends must wait for it, as if every chain were still growing.
            end = ChainGroup({chain: ends.get(chain, 0) for chain in group.ends}, frozenset(group.ends))
            yield Stretch(source.database.url, archive, follower.doubts, start, end)
            start = waypoint
    yield Stretch(source.database.url, archive, follower.doubts, start, group)


def _waypoints_of(source: Source, lead: int) -> Iterator[Waypoint]:
    if not source.archive:
        return waypoints.stored_waypoints(source.database, lead, 0)
    with source.database.read() as connection:
        catalog, folder = source.archive.open(connection)
    segments = catalog.groups.get(lead, [])
    archived = waypoints.records_in(segments[-1].heads) if segments else 0
    return itertools.chain(
        waypoints.archived_waypoints(segments, folder), waypoints.stored_waypoints(source.database, lead, archived)
    )


def _resume_after(connection: Connection, expired: list[Segment], follower: Follower, fresh: Connection) -> None:
    remainders, state, problems = waypoints.read_remainders(connection), None, []
    for segment in expired:
        if remainder := remainders.get(str(segment.remainder)):
            results.save_findings(fresh, segment.lead, parse_findings(remainder.findings))
        else:
            problems.append(f"Chain {segment.lead}: what was kept of the expired segment {segment.name} is missing.")
        state = remainder and remainder.state
    follower.jump(expired[-1].heads, parse_state(state) if state else ReplayState(damaged=True), problems)


def _waypoint_of(follower: Follower) -> Waypoint:
    return Waypoint(sorted(follower.heads.values()), dump_state(follower.state))


def _stands_at(follower: Follower, waypoint: Waypoint) -> bool:
    is_there = sorted(follower.heads.values()) == waypoint.heads
    return is_there and are_equivalent(follower.state, parse_state(waypoint.state))
