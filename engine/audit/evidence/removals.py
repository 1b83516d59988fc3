"""Checks that whatever has left the database left by a signed act, and is where that act put it (A9)."""

import hashlib
from collections.abc import Iterable, Iterator

from sqlalchemy import Connection, select

from tenure.engine.audit.archive.catalog import Catalog, Segment
from tenure.engine.audit.archive.folder import ArchiveFolder
from tenure.engine.audit.archive.formats import RecordsFile, rows_of
from tenure.engine.audit.archive.reader import KEPT_FACTS
from tenure.engine.audit.errors import DamagedFile, cause_of
from tenure.engine.audit.log.store import read_records, read_rows, removals
from tenure.engine.audit.log.tables import ARCHIVED_TABLES, archived, expired, seq_of
from tenure.engine.audit.records.facts import Note
from tenure.engine.audit.records.notes import SealedBinding

Fault = tuple[int, str]  # a chain, and what is wrong with it

_MOST_FILES = 10  # that are named for one group


def unsigned_removals(connection: Connection, catalog: Catalog) -> Iterator[Fault]:
    """The triggers and views go by two tables that anyone could write to, so those must say what the acts say."""
    for table, segments, verb in ((archived, catalog.segments, "archived"), (expired, catalog.expired, "expired")):
        stored = removals(connection, table)
        signed = {chain: through for segment in segments for chain, _, through in segment.ranges}
        for chain in stored.keys() | signed.keys():
            if (claimed := stored.get(chain, 0)) != (vouched := signed.get(chain, 0)):
                yield chain, f"{claimed} of its records are marked as {verb}, and signed acts account for {vouched}"


def damaged_files(catalog: Catalog, folder: ArchiveFolder, *, read: bool) -> Iterator[Fault]:
    """Unless `read`, a file is only checked to be there and to have the right size."""
    try:
        sizes = folder.sizes() if catalog.files else {}
    except OSError as error:
        unreadable = f"its archive in {folder.location} cannot be read: {cause_of(error)}"
        yield from {(segment.lead, unreadable) for segment in catalog.retained}
        return
    for lead, segments in catalog.groups.items():
        faults = []
        for file in (file for each in segments if not each.remainder for file in (each.events, each.records)):
            try:
                folder.check_size(file, sizes)
                if read:
                    folder.read(file)
            except DamagedFile as error:
                faults.append((lead, str(error)))
        yield from faults[:_MOST_FILES]


def altered_rows(connection: Connection, catalog: Catalog, folder: ArchiveFolder) -> Iterator[Fault]:
    """Checks the rows in removed segments that replay does not read."""
    for segment in catalog.segments:
        if segment.remainder and kept_digest(connection, segment.ranges) != segment.kept:
            yield segment.lead, f"a record that was kept from the expired segment {segment.name} was altered"
        if has_rows_left(connection, segment) and not _rows_left_are_archived(connection, segment, folder):
            yield segment.lead, f"a record was inserted into the archived segment {segment.name}"


def kept_digest(connection: Connection, ranges: Iterable[tuple[int, int, int]], *, bindings: bool = True) -> str:
    """Once a segment has expired, its links can no longer vouch for the records that stayed in the database."""
    digest = hashlib.sha256()
    for chain, after, through in sorted(ranges):
        for seq, time, fact in read_records(connection, chain, after, through, KEPT_FACTS):
            if bindings or not (type(fact) is Note and fact.kind == SealedBinding.kind):
                digest.update(ascii((chain, seq, time, *fact)).encode())
    return digest.hexdigest()


def has_rows_left(connection: Connection, segment: Segment) -> bool:
    """Archiving deletes rows a few at a time, so some are left if it is under way or was interrupted."""
    for chain, after, through in segment.ranges:
        for table in ARCHIVED_TABLES:
            key, deletable = seq_of(table, through)
            if connection.scalar(select(key).where(table.c.chain == chain, key > after, deletable).limit(1)):
                return True
    return False


def _rows_left_are_archived(connection: Connection, segment: Segment, folder: ArchiveFolder) -> bool:
    try:
        file = RecordsFile(folder.read(segment.records))
    except DamagedFile:
        return not segment.remainder  # a missing file is reported by itself, and an expired segment leaves no rows
    return all(
        {row[1:] for rows in read_rows(connection, table, *span) for row in rows}
        <= set(rows_of(file.part(table.name, *span)))
        for span in segment.ranges
        for table in ARCHIVED_TABLES
    )
