"""Reads a chain's links and records, from the database or from the archive, whichever holds them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat
from operator import itemgetter
from pathlib import Path
from typing import Any

from sqlalchemy import Connection

from tenure.engine.audit.archive.catalog import Catalog, Segment, read_catalog
from tenure.engine.audit.archive.folder import ArchiveFolder
from tenure.engine.audit.archive.formats import RecordsFile, lists_of, rows_of
from tenure.engine.audit.errors import BadKey, DamagedFile
from tenure.engine.audit.log.store import Link, has_head, log_id, read_links, read_records, removed_through
from tenure.engine.audit.log.tables import ARCHIVED_TABLES, TABLES, archived, links
from tenure.engine.audit.records.facts import Head, Record
from tenure.engine.audit.records.signing import parse_public_keys, public_pem
from tenure.verify.signatures import PublicKeys

_new: Callable[..., Any] = tuple.__new__
_MOVED_FACTS = [fact for fact, table in TABLES.items() if table in ARCHIVED_TABLES]
KEPT_FACTS = [fact for fact in TABLES if fact not in _MOVED_FACTS]


@dataclass(frozen=True)
class Archive:
    """Where to look for a log's archive, and which keys may have signed its acts."""

    default: Path
    public_keys: Callable[[], PublicKeys]
    given: str | None = None  # by --archive-dir

    def open(self, connection: Connection) -> tuple[Catalog, ArchiveFolder]:
        """Unless a place is given, a copy's own folder comes before the place that the last act names."""
        catalog = read_catalog(connection, self.trusted_keys())
        logged = None if self.default.is_dir() else catalog.location
        return catalog, ArchiveFolder(self.given or logged or str(self.default), log_id(connection))

    def trusted_keys(self) -> PublicKeys:
        try:
            return self.public_keys()
        except BadKey:  # the survey reports it
            return {}

    def portable(self) -> "Archive":
        """A copy that can be sent to another process or host."""
        pem = "".join(map(public_pem, self.trusted_keys().values())).encode()
        return Archive(self.default, functools.partial(parse_public_keys, pem, "A key") if pem else dict, self.given)


class LogReader:
    """Keeps one segment in memory, so make a new reader for each pass over the log."""

    def __init__(self, archive: Archive | None) -> None:
        self._archive = archive
        self._segment: Segment | None = None
        self._file: RecordsFile | None = None

    def read(self, connection: Connection, head: Head, through: int, count: int) -> tuple[list[Link], list[Record]]:
        """Returns the links after `head`, up to record `through` or about `count` records, and their records."""
        chain, after = head.chain, head.seq
        file = self._file_with(connection, chain, after + 1)
        following = rows_of(file.part(links.name, chain, after, min(through, after + count))) if file else ()
        if not (file and (found := [Link(*row) for row in following])):
            # If the archive should hold these records and does not, replay finds that their links are missing.
            found = read_links(connection, chain, after, through, count)
            return found, read_records(connection, chain, after, found[-1].last_seq) if found else []
        records = read_records(connection, chain, after, found[-1].last_seq, KEPT_FACTS)
        for fact in _MOVED_FACTS:
            # Replay reads millions of records, so they are made from whole columns and skip the constructors.
            seqs, times, *fields = lists_of(file.part(TABLES[fact].name, chain, after, found[-1].last_seq))
            facts = map(_new, repeat(fact), zip(*fields, strict=True))
            records += map(_new, repeat(Record), zip(seqs, times, facts, strict=True))
        return found, sorted(records, key=itemgetter(0))

    def has_head(self, connection: Connection, head: Head) -> bool:
        """Like the store's `has_head`, but a head in an archived segment is compared with that segment's link."""
        if file := self._file_with(connection, head.chain, head.seq):
            stored = file.table(links.name)
            position = stored.column("hash").index(head.hash).as_py()
            return (
                position >= 0 and (stored["chain"][position].as_py(), stored["last_seq"][position].as_py()) == head[:2]
            )
        return has_head(connection, head)

    def _file_with(self, connection: Connection, chain: int, seq: int) -> RecordsFile | None:
        if self._segment and self._segment.holds(chain, seq):
            return self._file
        if not self._archive or seq > removed_through(connection, archived, chain):
            return None
        catalog, folder = self._archive.open(connection)
        self._segment = next((segment for segment in catalog.segments if segment.holds(chain, seq)), None)
        self._file = None
        if self._segment and not self._segment.remainder:
            try:
                self._file = RecordsFile(folder.read(self._segment.records))
            except DamagedFile:  # the survey names the file
                return None
        return self._file
