"""What archiving, expiry and erasure share: sole charge of the archive, signed acts, and finishing what was begun."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from sqlalchemy import TableClause, delete, func, select

from tenure.engine.audit.archive.catalog import Catalog, Segment, record_act
from tenure.engine.audit.archive.folder import ArchiveFolder
from tenure.engine.audit.archive.formats import RecordsFile
from tenure.engine.audit.evidence import holders, restrictions
from tenure.engine.audit.evidence.home import Home
from tenure.engine.audit.evidence.removals import damaged_files, has_rows_left
from tenure.engine.audit.evidence.restores import read_restores
from tenure.engine.audit.evidence.secret_keys import Signer
from tenure.engine.audit.evidence.survey import Survey, survey
from tenure.engine.audit.log import control
from tenure.engine.audit.log.store import log_id
from tenure.engine.audit.log.tables import ARCHIVED_TABLES, seq_of
from tenure.engine.audit.queries.inquiry import Inquiry, damage_of
from tenure.engine.audit.records.actions import Act, ArchiveChosen, HoldPlaced
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.replay import results
from tenure.engine.audit.replay.catch_up import Rebuild
from tenure.engine.audit.replay.parallel import Spread
from tenure.engine.audit.replay.verify import altered_definitions
from tenure.engine.audit.replay.waypoints import read_remainders, records_in
from tenure.engine.audit.retention.holds import carry_hold
from tenure.engine.audit.retention.space import in_turn

_RECORDS_AT_ONCE = 10_000  # a server's commits wait for each deletion, so it must be brief


@dataclass
class Removed:
    """What came of a run of archiving or expiry."""

    segments: list[Segment] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # a group with any is left as it is, since it is evidence
    holds: set[str] = field(default_factory=set)  # those that kept a segment which was due to expire

    def note_damage(self, found: Survey, damage: Mapping[int, list[str]], lead: int) -> bool:
        """Adds the problems of the group and of the control chain, and returns whether there are any."""
        members = [CONTROL_CHAIN, *(chain for chain, standing in found.chains.items() if standing.lead == lead)]
        problems = [problem for chain in members for problem in damage.get(chain, [])]
        self.problems += [problem for problem in problems if problem not in self.problems]
        return bool(problems)


class Keeper:
    def __init__(self, inquiry: Inquiry, signer: Signer) -> None:
        self.database = inquiry.database
        self.change = inquiry.change
        self._inquiry = inquiry
        self._archive = archive = inquiry.archive
        self._signer = signer
        with self.database.read() as connection:
            self.folder = archive.open(connection)[1]
            self.restores = read_restores(connection, archive.trusted_keys())
        # The data directory's own folder is not logged, so a copy of that directory never leads back to the original.
        self.shown_location = None if self.folder.location == str(archive.default) else self.folder.location

    def catalog(self) -> Catalog:
        with self.database.read() as connection:
            return self._archive.open(connection)[0]

    def inspect(self) -> tuple[Survey, dict[int, list[str]]]:
        """Brings the verdicts up to date, and returns the survey with the problems of each chain that has any."""
        found = survey(self.database, self._inquiry.checkpoints, self._archive)
        self._inquiry.update_verdicts(found, Rebuild.IF_UNSIGNED)
        with results.scratch() as fresh, self.database.read() as connection:
            damage = damage_of(connection, found)
            if misleading := list(altered_definitions(connection, fresh)):  # the archive's events come from a view
                damage[CONTROL_CHAIN] = [*damage.get(CONTROL_CHAIN, []), *misleading]
        if any(damage.values()):  # reading the whole archive is slow, but it may name a file as the cause
            for chain, fault in damaged_files(found.catalog, self.folder, read=True):
                if (problem := f"Chain {chain}: {fault}.") not in damage.setdefault(chain, []):
                    damage[chain].insert(0, problem)
        return found, damage

    def require(self, privilege: str, table: TableClause) -> None:
        """Refuses a PostgreSQL role before any work is done, if the database would refuse it at the end."""
        with self.database.read() as connection:
            if not (self.database.file or connection.scalar(select(func.has_table_privilege(table.name, privilege)))):
                raise PermissionError(
                    f"This database role has no {privilege} privilege on {table.name}. Connect as the tables' owner. "
                    "To archive and expire as the serving role, run `tenure database grant` with --may-archive."
                )

    def sign(self, change: control.Change, act: Act) -> None:
        record_act(change, self._signer.key(), act, self._archive.trusted_keys())

    def remember_name(self, change: control.Change, name: str) -> None:
        """Keeps what lets a later holder's notice say that this name had an earlier one, if there is a digest key."""
        if digests := self._inquiry.digests:
            holders.remember_name(change.connection, digests, name)

    def end_state(self, segment: Segment) -> str:
        if not segment.remainder:
            return RecordsFile(self.folder.read(segment.records)).document("end")
        with self.database.read() as connection:
            return str(read_remainders(connection)[segment.remainder].state)

    def settle(self, segments: Sequence[Segment] = ()) -> None:
        """Makes the archive's files agree with the acts, and deletes the rows of `segments` from the database."""
        catalog = self.catalog()
        self.folder.settle(catalog.files, catalog.obsolete)
        for segment in segments:
            with self.database.read() as connection:
                if not has_rows_left(connection, segment):
                    continue
            if segment not in catalog.retained:  # rows are never deleted on the word of an act that does not verify
                raise OSError(f"The act that archives segment {segment.name} is not signed by a published key.")
            self.folder.read(segment.events)
            self.folder.read(segment.records)
            self._delete_rows(segment)

    def note_location(self) -> None:
        """Logs a new place before anything is written there, so that what a killed run leaves in it can be found."""
        if self.shown_location and self.shown_location not in self._noted_locations():
            with self.change() as change:
                change.record(ArchiveChosen(self.shown_location))

    def sweep_other_locations(self) -> None:
        """Deletes the pending files that a killed run left in another place than the present one."""
        with self.database.read() as connection:
            log = log_id(connection)
        for location in {str(self._archive.default), *self._noted_locations()} - {self.folder.location}:
            ArchiveFolder(location, log).settle(self.catalog().files)

    def _noted_locations(self) -> set[str]:
        """Those from before a restore are left out, because they may belong to an original that is still in use."""
        restored = self.restores[-1].seq if self.restores else 0
        with self.database.read() as connection:
            noted = control.entries(connection, ArchiveChosen)
        return {entry.detail.location for entry in noted if entry.seq > restored}

    def _delete_rows(self, segment: Segment) -> None:
        with self.database.write() as connection:
            passed = results.waypoints.c.chain == segment.lead, results.waypoints.c.records <= records_in(segment.heads)
            connection.execute(delete(results.waypoints).where(*passed))
        for chain, after, through in segment.ranges:
            for low in range(after, through, _RECORDS_AT_ONCE):
                with in_turn(), self.database.write() as connection:
                    for table in ARCHIVED_TABLES:
                        key, deletable = seq_of(table, through)
                        these = table.c.chain == chain, key > low, key <= low + _RECORDS_AT_ONCE
                        connection.execute(delete(table).where(*these, deletable))


@contextmanager
def keeping(home: Home, actor: str, spread: Spread | None = None) -> Iterator[Keeper]:
    """Waits for any other run, and first finishes whatever an earlier one left undone."""
    home.create_first_keys()
    signer = home.published_signer()
    with home.database.sole_archiver():
        keeper = Keeper(Inquiry.of(home, actor, spread=spread), signer)
        # Another copy of this log may share the archive, and may have placed a hold on it.
        for hold in restrictions.unknown_to(home.database, keeper.folder):
            if not isinstance(placed := hold.again, HoldPlaced):
                raise OSError(f"The hold {hold.id} in {keeper.folder.location} cannot be read, so nothing was changed.")
            with keeper.change() as change:
                carry_hold(change, placed)
        keeper.settle(keeper.catalog().retained)
        yield keeper
        home.keep_restrictions()  # the holds that stand now have an archive to be kept with
