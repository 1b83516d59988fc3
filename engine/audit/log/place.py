"""A database records where it is, so that a copy or a restored dump of it can tell that it is somewhere else (A10)."""

import ctypes
import os
import struct
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, column, select, table, update

from tenure.engine.audit.log.database import Database

# `upgraded` is when the log was brought up to format 3, or 0 if it began in that format.
log_home = table("log_home", column("place"), column("upgraded"))
NOWHERE = "nowhere"  # the place of a database that is known to be a copy

# A standby has the same three numbers as its primary. A restored dump, or a database made from a template, does not.
_ON_POSTGRESQL = """
    SELECT concat_ws(' ', system_identifier, (SELECT oid FROM pg_database WHERE datname = current_database()),
                     'audit_links'::regclass::oid)
    FROM pg_control_system()
"""

# Python has no statx, which is the only way to ask Linux when a file was created.
_AT_FDCWD, _AT_EMPTY_PATH, _STATX_BTIME = -100, 0x1000, 0x800
_STATX = struct.Struct("=I76xqI164x")  # the mask, and the seconds and nanoseconds of the birth


class Birth(NamedTuple):
    """Tells a file from a copy of it. A rename, a remount and a change of owner all leave a file's birth as it was.

    An inode's number would not be enough, since a copy that replaces a deleted file often gets that file's number.
    """

    inode: int
    nanoseconds: int  # since 1970, or 0 if the file system keeps no time of birth that a copy cannot set

    @classmethod
    def of(cls, file: Path | int) -> "Birth":
        """Takes a path or a descriptor. It opens nothing, because closing a SQLite file would drop its locks."""
        inode, buffer = os.stat(file).st_ino, ctypes.create_string_buffer(_STATX.size)  # noqa: PTH116
        where = (file, b"", _AT_EMPTY_PATH) if isinstance(file, int) else (_AT_FDCWD, os.fsencode(file), 0)
        if statx := getattr(ctypes.CDLL(None), "statx", None):
            statx(*where, _STATX_BTIME, buffer)
        mask, seconds, nanoseconds = _STATX.unpack(buffer.raw)
        return cls(inode, seconds * 10**9 + nanoseconds if mask & _STATX_BTIME else 0)

    def __str__(self) -> str:
        return f"{self.inode} {self.nanoseconds}"

    def is_written_as(self, text: str) -> bool:
        """The time decides where there is one, because some network file systems renumber files at each mount."""
        inode, _, nanoseconds = text.partition(" ")
        if self.nanoseconds and nanoseconds.isdecimal() and int(nanoseconds):
            return self.nanoseconds == int(nanoseconds)
        return inode == str(self.inode)


def _place_of(database: Database, connection: Connection) -> str:
    return str(Birth.of(database.file) if database.file else connection.exec_driver_sql(_ON_POSTGRESQL).scalar_one())


def record_place(connection: Connection, database: Database | None, *, if_unknown: bool = False) -> None:
    """Records that the connection's database is the original at `database`, or with None that it is a copy."""
    recorded = update(log_home).values(place=_place_of(database, connection) if database else NOWHERE)
    connection.execute(recorded.where(log_home.c.place.is_(None)) if if_unknown else recorded)


def is_in_its_place(database: Database) -> bool:
    with database.read() as connection:
        recorded = str(connection.scalar(select(log_home.c.place)))
        if database.file:
            return Birth.of(database.file).is_written_as(recorded)
        return recorded == _place_of(database, connection)
