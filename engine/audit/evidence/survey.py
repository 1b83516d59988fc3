"""Compares each chain with its anchors: the heads that checkpoints and the control chain's closing records give."""

from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from sqlalchemy import Connection, TableClause, bindparam, func, select

from tenure.engine.audit.archive.catalog import Catalog, read_catalog
from tenure.engine.audit.archive.reader import Archive, LogReader
from tenure.engine.audit.errors import BadKey
from tenure.engine.audit.evidence import removals
from tenure.engine.audit.evidence.checkpoints import Checkpoint, CheckpointFolder, CopyLabel, named_by, read_checkpoints
from tenure.engine.audit.evidence.restores import Restore, read_new_log_keys, read_restores
from tenure.engine.audit.evidence.restrictions import RESTRICTING
from tenure.engine.audit.log.control import Entry, Registration, entries, registrations, unreadable
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.faults import FAULTS, Fault, read_faults
from tenure.engine.audit.log.store import has_head, log_id, read_head
from tenure.engine.audit.log.tables import TABLES, links, notes, stored_requests
from tenure.engine.audit.records.actions import (
    BackupRestored,
    ChainClosed,
    ChainOpened,
    ClockStepped,
    ForensicQuery,
    LogKeyStarted,
    LossAccepted,
    TenantCreated,
)
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.facts import Head
from tenure.engine.audit.times.clock import iso
from tenure.verify.signatures import PublicKeys

# If a record of these kinds, a fault or a restriction cannot be read, nobody knows how far an answer may reach.
_RELIED_ON = ChainOpened, ChainClosed, ClockStepped, LossAccepted, BackupRestored, TenantCreated, LogKeyStarted

# Every answer looks in every chain for records that lie outside its links, so that is one query, which is built once.
_OUTSIDE = [(t, outside) for t in TABLES.values() for outside in (t.c.seq > bindparam("last"), t.c.seq < 1)]
_STRAYS = select(
    *(select(t.c.seq).where(t.c.chain == bindparam("chain"), out).limit(1).scalar_subquery() for t, out in _OUTSIDE)
)


@dataclass
class ChainStatus:
    chain: int
    registration: Registration | None = None
    has_requests: bool = False
    has_checkpoints: bool = False  # the chain's server signed checkpoints, whether or not the log agrees with them
    checkpoint: Checkpoint | None = None  # the newest of the server's checkpoints that the log agrees with
    signed_through: int = 0
    anchored_through: int = 0
    contradicted: tuple[Head, str] | None = None  # the earliest anchor that the chain does not match, and its source
    problems: list[str] = field(default_factory=list)
    lead: int | None = None  # the first chain of this chain's group, set once the group has been replayed
    waits: list[str] = field(default_factory=list)

    @property
    def is_unsigned(self) -> bool:
        """A server signs before it serves, so one that has requests and no checkpoint has lost its checkpoints."""
        return self.has_requests and not self.has_checkpoints

    @property
    def doubted_after(self) -> int | None:
        if self.contradicted:
            return self.anchored_through if self.anchored_through < self.contradicted[0].seq else 0
        return 0 if self.chain != CONTROL_CHAIN and not self.registration else None


@dataclass
class Survey:
    log: str
    chains: dict[int, ChainStatus] = field(default_factory=dict)
    began: int | None = None  # the time of the log's first record
    label: CopyLabel | None = None
    is_whole_copy: bool = False  # the label says that the copy is whole, and every running server signed for it
    losses: list[Entry[LossAccepted]] = field(default_factory=list)
    restores: list[Restore] = field(default_factory=list)
    new_log_keys: list[Entry[LogKeyStarted]] = field(default_factory=list)
    clock_steps: list[Entry[ClockStepped]] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    catalog: Catalog = field(default_factory=Catalog)
    other_logs: set[str] = field(default_factory=set)  # logs whose checkpoints are in the folder unexplained
    problems: list[str] = field(default_factory=list)  # problems of the log as a whole, not of one chain

    @property
    def doubts(self) -> dict[int, int]:
        return {chain: s.doubted_after for chain, s in self.chains.items() if s.doubted_after is not None}

    @property
    def boots(self) -> list[Registration]:
        return [standing.registration for _, standing in sorted(self.chains.items()) if standing.registration]

    @property
    def servers(self) -> list[Registration]:
        return [boot for boot in self.boots if boot.serves]

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """Each server's newest checkpoint that the log agrees with."""
        return [standing.checkpoint for standing in self.chains.values() if standing.checkpoint]

    @property
    def boots_without_checkpoints(self) -> list[Registration]:
        """Those whose checkpoints are not in the folder, unless an operator has accepted their loss."""
        given_up = {chain for loss in self.losses for chain in loss.detail.boots}
        return [boot for boot in self.boots if self.chains[boot.chain].is_unsigned and boot.chain not in given_up]

    def standing(self, chain: int) -> ChainStatus:
        return self.chains.setdefault(chain, ChainStatus(chain))


def survey(
    database: Database,
    folder: CheckpointFolder,
    archive: Archive | None = None,
    *,
    thorough: bool = False,
    read_archive: bool = False,
) -> Survey:
    """Unless `thorough`, only each file's last checkpoint is checked: it vouches for all that came before.

    The archive's files are only listed, unless `thorough` or `read_archive`. Without `archive` they are not checked.
    """
    with database.read() as connection:
        began = connection.scalar(select(notes.c.time).where(notes.c.chain == CONTROL_CHAIN, notes.c.seq == 1))
        found = Survey(log_id(connection), began=began if isinstance(began, int) else None, label=folder.label())
        found.losses = entries(connection, LossAccepted)
        found.clock_steps = entries(connection, ClockStepped)
        found.problems += unreadable(connection, *_RELIED_ON, *FAULTS, *RESTRICTING)
    logs = {file: named_by(file)[0] for file in folder.files()}
    files = [file for file, log in logs.items() if log == found.log]
    if not folder.shared:
        given_up = {loss.detail.log for loss in found.losses}
        found.other_logs = set(logs.values()) - {found.log} - given_up
    if found.other_logs:
        found.problems.append(
            f"{folder.path} holds checkpoints of another log than this one ({found.log}), so the database was "
            "replaced or rewritten from its start. If that was meant, move those files away."
        )
    try:
        keys = folder.public_keys()
    except BadKey as error:
        if folder.pinned_keys:
            raise
        keys = {}
        found.problems.append(str(error))
    reader = LogReader(archive if thorough else None)
    for file in files:
        if thorough or not _check_file(database, reader, found, file, keys, last_only=True):
            _check_file(database, reader, found, file, keys, last_only=False)

    with database.read() as connection:
        found.catalog, archive_folder = archive.open(connection) if archive else (read_catalog(connection, keys), None)
        found.restores = read_restores(connection, keys)
        found.new_log_keys = read_new_log_keys(connection, keys)
        faults = list(removals.unsigned_removals(connection, found.catalog))
        if archive_folder:
            faults += removals.damaged_files(found.catalog, archive_folder, read=thorough or read_archive)
            faults += removals.altered_rows(connection, found.catalog, archive_folder) if thorough else ()
        for chain, fault in faults:
            found.standing(chain).problems.append(f"Chain {chain}: {fault}.")
        for segments in found.catalog.groups.values():
            for head in segments[-1].heads:
                source = f"the act that archived segment {segments[-1].name}"
                _anchor(found.standing(head.chain), head, source, is_stored=has_head(connection, head))
        found.faults = read_faults(connection)
        for registration in registrations(connection):
            standing = found.standing(registration.chain)
            standing.registration = registration
            if registration.end:
                source = "its close in the control chain"
                _anchor(standing, registration.end, source, is_stored=has_head(connection, registration.end))
        for table in (links, *TABLES.values()):
            for chain in _chains_in(connection, table):
                found.standing(chain).has_requests |= table is stored_requests
        for standing in found.chains.values():
            standing.problems += [f"Chain {standing.chain}: {fault}." for fault in _faults(connection, standing)]
        found.is_whole_copy = bool(found.label and found.label.whole) and _copying_was_signed(connection, found)
    return found


def _copying_was_signed(connection: Connection, found: Survey) -> bool:
    """Whether every running server signed the record that a snapshot or backup logs before it starts to copy."""
    running = [found.chains[boot.chain] for boot in found.servers if not boot.end]
    if not running:
        return True
    signed = min(server.checkpoint.control_seq if server.checkpoint else 0 for server in running)
    return any(
        running[-1].chain < entry.seq <= signed and entry.detail.question in ("snapshot", "backup")
        for entry in entries(connection, ForensicQuery)
    )


def _check_file(
    database: Database, reader: LogReader, found: Survey, file: Path, keys: PublicKeys, *, last_only: bool
) -> bool:
    sound, unsigned = True, []
    for checkpoint in read_checkpoints(file, keys, last_only=last_only):
        if not isinstance(checkpoint, Checkpoint):
            unsigned.append(checkpoint)
            continue
        agrees, server = True, found.standing(checkpoint.server)
        with database.read() as connection:  # begun after reading the line, so the log is at least as new as it
            for head in checkpoint.heads:
                standing = found.standing(head.chain)
                source = f"the checkpoint of {iso(checkpoint.time)}"
                if _anchor(standing, head, source, is_stored=reader.has_head(connection, head)):
                    standing.signed_through = max(standing.signed_through, head.seq)
                else:
                    sound = agrees = False
        server.has_checkpoints = True
        if agrees:
            server.checkpoint = max(checkpoint, server.checkpoint or checkpoint, key=attrgetter("control_seq", "time"))
    if unsigned and not last_only:
        chain = named_by(file)[1]
        (found if chain is None else found.standing(chain)).problems.extend(unsigned[:3])
    return sound and not unsigned


def _anchor(standing: ChainStatus, head: Head, source: str, *, is_stored: bool) -> bool:
    if is_stored:
        standing.anchored_through = max(standing.anchored_through, head.seq)
        return True
    if not standing.contradicted or head.seq < standing.contradicted[0].seq:
        standing.contradicted = head, source
    return False


def _faults(connection: Connection, standing: ChainStatus) -> list[str]:
    head, registration, faults = read_head(connection, standing.chain), standing.registration, []
    if not isinstance(head.seq, int):
        return ["its last link was altered"]
    if standing.contradicted:
        anchor, source = standing.contradicted
        if not head.seq:
            faults.append(f"this writer is missing altogether, though {source} has {anchor.seq} of its records")
        elif head.seq < anchor.seq:
            faults.append(f"its tail was cut off after record {head.seq}, since {source} has record {anchor.seq}")
        else:
            faults.append(f"it was recomputed between records {standing.doubted_after} and {anchor.seq}, by {source}")
    if standing.chain != CONTROL_CHAIN and not registration:
        faults.append("it is not registered in the control chain")
    if registration and registration.end and head.seq > registration.end.seq:
        faults.append(f"records {registration.end.seq + 1} to {head.seq} were added after it was closed")
    strays = zip(_OUTSIDE, connection.execute(_STRAYS, {"chain": standing.chain, "last": head.seq}).one(), strict=True)
    return faults + [f"record {seq} of {table.name} is in no link" for (table, _), seq in strays if seq is not None]


def _chains_in(connection: Connection, table: TableClause) -> list[int]:
    """Lists a table's chains by seeking along the primary key, because SELECT DISTINCT would read every row."""
    chains, lowest = [], select(func.min(table.c.chain))
    chain = connection.scalar(lowest)
    while isinstance(chain, int):
        chains.append(chain)
        chain = connection.scalar(lowest.where(table.c.chain > chain))
    return chains
