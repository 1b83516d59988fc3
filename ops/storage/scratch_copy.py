"""When forensics must work on a copy of a SQLite database, and how that copy is made."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tenure.engine.audit.custody import MARKER
from tenure.engine.audit.files import disk_is_full

_LOCKED, _FULL = "locked", "on a full disk"
_INDEX_BYTES = 32 << 10  # the minimum size of SQLite's -shm file while a connection is open


def why_unwritable(file: Path) -> str | None:
    if (file.parent / MARKER).exists():
        return "a snapshot"
    if not (os.access(file, os.W_OK) and os.access(file.parent, os.W_OK)):
        return "read-only"
    if disk_is_full(file):
        return _FULL
    with closing(sqlite3.connect(file, timeout=2, isolation_level=None)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.DatabaseError as error:  # other errors are reported when the database is really opened
            return _LOCKED if error.sqlite_errorcode == sqlite3.SQLITE_BUSY else None
    return None


@contextmanager
def scratch_copy(file: Path, reason: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        copy, index = Path(folder, "tenure.db"), Path(f"{file}-shm")
        try:
            in_use = reason in (_LOCKED, _FULL) and index.exists() and index.stat().st_size >= _INDEX_BYTES
            _copy(file, copy, in_use=in_use)
        except (OSError, sqlite3.Error) as error:
            raise OSError(
                f"{file} is {reason}, so this command works on a copy, which could not be made in {folder}: {error}. "
                f"Set TMPDIR to a folder with room for {file.stat().st_size / 1e6:,.1f} MB."
            ) from error
        yield copy


def _copy(file: Path, copy: Path, *, in_use: bool) -> None:
    """A database in use needs SQLite's backup API. An idle one is copied as files, as opening it writes beside it."""
    if in_use:
        with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(copy)) as target:
            source.backup(target)
        return
    for suffix in ("", "-wal"):
        with suppress(FileNotFoundError):
            shutil.copyfile(f"{file}{suffix}", f"{copy}{suffix}")
