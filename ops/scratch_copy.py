"""When forensics must work on a copy of a SQLite database, and how that copy is made."""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from tenure.engine.audit.evidence.snapshot import MARKER

LOCKED = "locked"


def why_unwritable(file: Path) -> str | None:
    if (file.parent / MARKER).exists():
        return "a snapshot"
    if not (os.access(file, os.W_OK) and os.access(file.parent, os.W_OK)):
        return "read-only"
    with closing(sqlite3.connect(file, timeout=2, isolation_level=None)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.DatabaseError as error:  # any other trouble is reported when it is opened properly
            return LOCKED if error.sqlite_errorcode == sqlite3.SQLITE_BUSY else None
    return None


def copy_database(file: Path, copy: Path, *, in_use: bool) -> None:
    """Only SQLite can copy a database that is in use, and it cannot open one at rest without writing beside it."""
    if in_use:
        with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
        return
    for suffix in ("", "-wal"):
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{file}{suffix}", f"{copy}{suffix}")
