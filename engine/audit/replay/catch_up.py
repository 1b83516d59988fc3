"""Brings the stored verdicts up to date. Any number of processes may do so at once.

A finding is never overwritten by a replay that saw less (A11). A rebuild that cannot read the archive stores nothing,
and only reports what it lacked. One that meets damage, or trusts other keys, may add findings but takes none away.
"""

import json
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from sqlalchemy import Connection, TableClause, update

from tenure.engine.audit.archive.catalog import Catalog
from tenure.engine.audit.evidence.removals import damaged_files, unsigned_removals
from tenure.engine.audit.log.store import has_head, removals
from tenure.engine.audit.log.tables import archived, expired
from tenure.engine.audit.records.versions import VERDICT_RULES_VERSION
from tenure.engine.audit.replay import results, waypoints
from tenure.engine.audit.replay.chain_group import ChainGroup, group_of
from tenure.engine.audit.replay.follower import Follower
from tenure.engine.audit.replay.integrity import CursorSigner, alterations, tally
from tenure.engine.audit.replay.parallel import Source, replay_from_start
from tenure.engine.audit.replay.results import Cursor
from tenure.engine.audit.replay.stored import dump_state, parse_state

_WITHOUT_ARCHIVE = "without the archive"  # in place of the rules' version, so that such verdicts are never current
_LEFT = (
    "Chain {}: it could not be replayed from its start, so its stored verdicts are shown, and were left as they are."
)


class Rebuild(Enum):
    """When to rebuild the stored verdicts from the start of the log. Each member includes the ones before it."""

    IF_STALE = auto()  # the rules, the append-only triggers or the chains have changed since the verdicts were stored
    IF_UNSIGNED = auto()  # no trusted key has signed the stored verdicts
    ALWAYS = auto()


class Caught(NamedTuple):
    group: ChainGroup
    waits: list[str]  # what could not be judged yet, and why


def basis(connection: Connection, doubts: Mapping[int, int], rules: object = VERDICT_RULES_VERSION) -> str:
    return f"{rules}/{schema_stamp(connection)}/{json.dumps(sorted(doubts.items()))}"


def doubts_of(cursor: Cursor | None) -> dict[int, int]:
    try:
        return {int(chain): int(seq) for chain, seq in json.loads(cursor.basis.rpartition("/")[2])} if cursor else {}
    except (TypeError, ValueError):
        return {}


def schema_stamp(connection: Connection) -> str:
    """Returns a value that changes when an append-only trigger is dropped or disabled, which altering the log needs.

    This is only a cheap tripwire. If it is evaded, the stored verdicts are still those of the unaltered log.
    """
    if connection.dialect.name == "sqlite":
        return str(connection.exec_driver_sql("PRAGMA schema_version").scalar())
    triggers = (
        "SELECT md5(string_agg(xmin::text, ' ' ORDER BY oid)) FROM pg_trigger WHERE starts_with(tgname, 'audit_')"
    )
    return str(connection.exec_driver_sql(triggers).scalar())


def restamp(connection: Connection, earlier_stamp: str) -> None:
    """Keeps current the cursors that were so under `earlier_stamp`. Only call it if no trigger has changed since."""
    for lead, cursor in results.read_cursors(connection).items():
        doubts = doubts_of(cursor)
        was_current = cursor.basis.split("/")[:2] == [str(VERDICT_RULES_VERSION), earlier_stamp]
        new_basis = basis(connection, doubts, VERDICT_RULES_VERSION if was_current else "stale")
        connection.execute(update(results.cursors).where(results.cursors.c.chain == lead).values(basis=new_basis))


def catch_up(
    source: Source,
    chain: int,
    doubts: Mapping[int, int] | None,
    signer: CursorSigner,
    *,
    rebuild: Rebuild = Rebuild.IF_STALE,
) -> Caught:
    """Judges all that the chain's group held at the time of the call. `doubts=None` keeps the cursor's doubts."""
    with source.database.read() as connection:
        group = group_of(connection, chain)
        if doubts is None:
            doubts = doubts_of(results.read_cursor(connection, group.lead))
    replay = _Replay(source, group, {number: seq for number, seq in doubts.items() if number in group.ends}, signer)
    while (waits := replay.attempt(rebuild)) is None:
        pass  # another process moved the cursor, so continue from there
    return Caught(group, waits)


class _ArchiveUnseen(Exception):
    """Its arguments say what a rebuild could not read."""


class _Replay:
    def __init__(self, source: Source, group: ChainGroup, doubts: Mapping[int, int], signer: CursorSigner) -> None:
        self._source = source
        self._database = source.database
        self._group = group
        self._lead = group.lead
        self._doubts = doubts
        self._signer = signer
        self._basis = ""

    def attempt(self, rebuild: Rebuild) -> list[str] | None:
        """Returns what could not be judged yet, or None if another process moved the cursor meanwhile."""
        with self._database.read() as connection:
            stored, self._basis = results.read_cursor(connection, self._lead), basis(connection, self._doubts)
            state = results.read_state(connection, self._lead)
            current = stored and stored.basis == self._basis and all(has_head(connection, h) for h in stored.heads)
            gone = self._removed(connection, expired)
            is_new = not (stored or self._removed(connection, archived) or results.has_findings(connection, self._lead))
        if is_new and sum(self._group.ends.values()) < 2 * waypoints.SEGMENT_RECORDS:  # too short to share out
            return self._go_on(Follower(self._doubts, archive=self._source.archive), None, signed=True)
        if not stored or any(through > stored.ends.get(chain, 0) for chain, through in gone.items()):
            return self._rebuild(stored, may_leave=False)  # there is nothing to go on from

        signed, unseen = self._signer.vouches_for(stored, state), []
        if not current or rebuild is Rebuild.ALWAYS or (rebuild is Rebuild.IF_UNSIGNED and not signed):
            try:
                return self._rebuild(stored, may_leave=True)
            except _ArchiveUnseen as error:
                unseen, self._basis = list(error.args), stored.basis
        if all(stored.ends.get(chain, 0) >= end for chain, end in self._group.ends.items()):
            return unseen
        try:
            follower = Follower(self._doubts, stored.heads, parse_state(state), stored.problems, self._source.archive)
        except ValueError:
            return self._rebuild(stored, may_leave=False)
        waits = self._go_on(follower, stored, signed=signed)
        return None if waits is None else unseen + waits

    def _go_on(self, follower: Follower, stored: Cursor | None, *, signed: bool) -> list[str] | None:
        """Replays onwards from the cursor. If that cursor was not signed, the later ones are not signed either."""
        while True:
            with self._database.read() as connection:
                findings = follower.advance(connection, self._group)
            if findings is None:
                return follower.waits
            state = dump_state(follower.state)
            with self._database.exclusive(self._lead) as connection:  # brief, because a server's log waits for it
                if results.read_cursor(connection, self._lead) != stored:
                    return None
                if not stored:
                    results.forget(connection, self._lead)
                follower.problems += [p for p in alterations(connection, stored) if p not in follower.problems]
                results.save_findings(connection, self._lead, findings)
                before, stored = stored, self._save_cursor(connection, follower, state, signed=signed)
                if waypoints.is_due(before.heads if before else [], stored.heads):
                    waypoints.save_waypoint(connection, self._lead, waypoints.Waypoint(stored.heads, state))

    def _rebuild(self, stored: Cursor | None, *, may_leave: bool) -> list[str] | None:
        """Replays from the start into a scratch database, and then corrects what differs in one transaction.

        That way, a concurrent reader never sees a settled verdict go back to pending. With `may_leave`, it raises
        _ArchiveUnseen instead of storing what it made of a log whose archive it could not read.
        """
        outdated = set[int]()
        with self._database.read() as connection:
            gone = self._removed(connection, expired)
        with results.scratch() as fresh:
            follower = replay_from_start(self._source, self._group, self._doubts, fresh)
            if follower.problems and (unseen := self._unseen()):
                if may_leave:
                    raise _ArchiveUnseen(*unseen, _LEFT.format(self._lead))
                with self._database.read() as connection:
                    self._basis = basis(connection, self._doubts, _WITHOUT_ARCHIVE)

            def advance_to_the_end(connection: Connection) -> None:
                group = group_of(connection, self._lead)
                while (findings := follower.advance(connection, group)) is not None:
                    results.save_findings(fresh, self._lead, findings)
                    outdated.update(request for request, _ in findings)

            with self._database.read() as connection:  # a server may have judged more since
                advance_to_the_end(connection)
                for table in (results.verdicts, results.exposures):
                    outdated.update(results.differing(connection, fresh, table, table.c.chain == self._lead))
            with self._database.exclusive() as connection:
                if self._removed(connection, expired) != gone:  # what expired meanwhile looked like damage
                    return None
                advance_to_the_end(connection)
                if self._may_have_seen_less(follower, stored):
                    results.carry_findings(connection, fresh, self._lead)
                results.copy_findings(fresh, connection, outdated)
                results.copy_waypoints(fresh, connection, self._lead, sum(self._removed(connection, archived).values()))
                self._save_cursor(connection, follower, dump_state(follower.state), signed=True)
        return follower.waits

    def _unseen(self) -> list[str]:
        """Why some of the group's archived records are out of reach. A file that is there but was edited is damage."""
        if not self._source.archive:
            return []
        with self._database.read() as connection:
            catalog, folder = self._source.archive.open(connection)
            faults = list(unsigned_removals(connection, catalog))
        faults += damaged_files(Catalog({self._lead: catalog.groups.get(self._lead, [])}), folder, read=False)
        return [f"Chain {chain}: {fault}." for chain, fault in faults if chain in self._group.ends]

    def _may_have_seen_less(self, follower: Follower, stored: Cursor | None) -> bool:
        reached = {head.chain: head.seq for head in follower.heads.values()}
        is_shorter = stored and any(seq > reached.get(chain, 0) for chain, seq in stored.ends.items())
        return bool(follower.problems or follower.waits or self._doubts or is_shorter or self._source.has_other_keys)

    def _removed(self, connection: Connection, table: TableClause) -> dict[int, int]:
        return {chain: through for chain, through in removals(connection, table).items() if chain in self._group.ends}

    def _save_cursor(self, connection: Connection, follower: Follower, state: str, *, signed: bool) -> Cursor:
        heads = sorted(follower.heads.values())
        found = tally(connection, self._lead, {head.chain: head.seq for head in heads})
        cursor = Cursor(self._lead, heads, self._basis, found, list(follower.problems), follower.state.clean)
        cursor = self._signer.signed(cursor, state) if signed else cursor
        results.save_cursor(connection, cursor, state)
        return cursor
