"""Consistent copies of a log: a snapshot, a backup, and a move to another database.

A snapshot has the log, its archive, its checkpoints and the public keys, and no secret. The other two take `accounts`,
which are the tables that a server needs besides the log.
"""

import shutil
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from sqlalchemy import URL, Connection, TableClause, delete, select, update

from tenure.engine.audit.archive.folder import ArchiveFolder
from tenure.engine.audit.archive.reader import Archive
from tenure.engine.audit.errors import BadStorage, OutOfReach, cause_of
from tenure.engine.audit.evidence.checkpoints import CheckpointFolder, named_by
from tenure.engine.audit.evidence.coverage import Coverage
from tenure.engine.audit.evidence.home import Home
from tenure.engine.audit.evidence.losses import LostPart, require_nothing_lost
from tenure.engine.audit.evidence.removals import unsigned_removals
from tenure.engine.audit.evidence.survey import survey
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.place import NOWHERE, is_in_its_place, log_home, record_place
from tenure.engine.audit.log.store import insert_rows, log_id
from tenure.engine.audit.log.tables import TABLES, archived, expired, former_names, links, tenants
from tenure.engine.audit.queries.inquiry import Inquiry
from tenure.engine.audit.replay import results
from tenure.engine.audit.replay.catch_up import restamp, schema_stamp
from tenure.engine.audit.times.period import Period
from tenure.engine.audit.tree import tables as tree
from tenure.migrations import schema

MARKER = "SNAPSHOT.txt"


def take_snapshot(inquiry: Inquiry, target: Path, shown_as: Path | None = None, *, partial: bool = False) -> list[str]:
    """Makes `target` a data directory that `tenure audit` can open. `shown_as` is where a draft will end up."""
    with inquiry.about("snapshot", Period(), folder=str((shown_as or target).absolute())) as evidence:
        whole = evidence.coverage.has_whole_end
    (target / MARKER).write_text("While this file is here, `tenure audit` works on a copy and changes nothing here.\n")
    return _copy_evidence(inquiry, target, whole=whole, partial=partial)


def back_up(inquiry: Inquiry, home: Home, target: Path, accounts: Sequence[TableClause], *, partial: bool) -> list[str]:
    """Makes `target` a data directory that can serve, once it has been accepted."""
    if not (secrets := home.path / "secrets").is_dir():
        raise BadStorage(f"There is no {secrets}, and a backup needs it. Give the server's --data-dir.")
    require_nothing_lost(home, LostPart.DIGEST_KEY, LostPart.SIGNING_KEY)
    with inquiry.about("backup", Period()) as evidence:
        whole = evidence.coverage.has_whole_end
    missing = _copy_evidence(inquiry, target, (*accounts, former_names), whole=whole, partial=partial)
    shutil.copytree(secrets, target / "secrets")
    return missing


def move_log(inquiry: Inquiry, target: Database, accounts: Sequence[TableClause]) -> int:
    """Verifies the log before and after, and returns its number of records. The caller must hold the server's lock."""
    source = inquiry.database
    is_original = is_in_its_place(source)
    if problems := inquiry.verify()["problems"]:
        raise OSError(f"The log does not verify where it is, so nothing was moved. {problems[0]}")
    with source.exclusive() as reading, target.exclusive() as writing:  # nothing may change during the copy
        if schema.stored_version(writing):
            raise BadStorage(f"{target} already has Tenure's tables. Name an empty database.")
        _copy_tables(reading, writing, (*accounts, former_names))
    result = replace(inquiry, database=target, home=None).verify()
    if not result["ok"]:
        raise OSError(f"The copy does not verify, so keep using {source}. {result['problems'][0]}")
    if is_original:  # a backup that is moved stays a copy, until it is accepted
        with source.write() as old, target.write() as new:
            record_place(old, None)
            record_place(new, target)
    source.fold()
    return int(result["records"])


def _copy_evidence(
    inquiry: Inquiry, target: Path, also: Sequence[TableClause] = (), *, whole: bool, partial: bool
) -> list[str]:
    """The copy is SQLite, whatever the source is. `whole` says that nothing is missing from the end of the source.

    Returns what could not be copied. Unless the copy may be `partial`, that raises OutOfReach instead.
    """
    database, checkpoints = inquiry.database, inquiry.checkpoints
    # Copy the checkpoints first, so that none of them is ahead of the copied log.
    folder = CheckpointFolder(target / "checkpoints")
    with database.read() as connection:
        log = log_id(connection)
    files = [file for file in checkpoints.files() if not checkpoints.shared or named_by(file)[0] == log]
    folder.key_folder.mkdir(parents=True)
    for file in files:
        shutil.copy(file, folder.path)
    for key in checkpoints.key_files():
        shutil.copy(key, folder.key_folder)

    file, archive = target / "tenure.db", ArchiveFolder(str((target / "archive").absolute()), log)
    file.touch(0o600)
    with closing(Database(URL.create("sqlite", database=str(file)))) as copy:
        with copy.write() as out, database.read() as source:
            _copy_tables(source, out, also)
            unread = _copy_archive(source, inquiry.archive, archive)
        found = survey(copy, folder)
        folder.write_label(Coverage.of(found, live=False).through, whole=whole)
        with copy.read() as connection:
            missing = [f"Chain {chain}: {fault}." for chain, fault in unsigned_removals(connection, found.catalog)]

    given_up = {name for restore in found.restores for name in restore.accepted.missing_files}
    missing += [problem for name, problem in unread.items() if name not in given_up]
    if boots := ", ".join(str(boot.chain) for boot in found.boots_without_checkpoints):
        missing.insert(0, f"{checkpoints.path} lacks the signed checkpoints of boot {boots}, or their public keys.")
    if missing and not partial:
        more = f" {len(missing) - 1} more things are missing." if missing[1:] else ""
        raise OutOfReach(f"Not all of the evidence is in reach. {missing[0]}{more}")
    return missing


def _copy_archive(source: Connection, archive: Archive, target: ArchiveFolder) -> dict[str, str]:
    """Copies each file as it is found, because a damaged one is evidence too. Returns why any could not be read."""
    catalog, folder = archive.open(source)
    unread = {}
    if catalog.groups:
        Path(target.location).mkdir()  # even if it stays empty, so that the copy never reads the original's archive
    for file in catalog.files:
        try:
            content = folder.read_unchecked(file)
        except OSError as error:
            unread[file.name] = f"The archive in {folder.location} cannot be read: {cause_of(error)}."
            continue
        if content is None:
            unread[file.name] = f"The archive's file {file.name} is missing from {folder.location}."
        else:
            target.put(file.name, content)
    return unread


def _copy_tables(source: Connection, out: Connection, also: Sequence[TableClause]) -> None:
    """Copies the tenants, the log, its tree, replay's results and the tables in `also` into the empty `out`.

    That database then knows that it is a copy.
    """
    schema.upgrade(out)
    out.execute(delete(tree.state))
    for table in (tenants, *also, links, *TABLES.values(), archived, expired, *results.DERIVED, *tree.ALL):
        at_once = 10 if table in (*also, results.cursors, results.waypoints) else 10_000  # some rows have megabytes
        for rows in source.execute(select(table), execution_options={"yield_per": at_once}).partitions():
            insert_rows(out, table, list(map(tuple, rows)))
    out.execute(update(log_home).values(place=NOWHERE, upgraded=source.scalar(select(log_home.c.upgraded))))
    restamp(out, schema_stamp(source))
