"""What it takes to keep a log safely in a SQLite file."""

import fcntl
import os
import secrets
import sqlite3
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import Connection
from sqlalchemy.exc import OperationalError

from tenure.engine.audit.files import take_lock

LOCK_WAIT_SECONDS = 5.0
WAL_BYTES = 16 << 20  # the size that the write-ahead file is cut back to. SQLite empties it at about 4 MB.
# From the file's first page: the page size, the change counter, the page count, the user version and application id.
_HEADER = struct.Struct(">16xH6xII28xI4xI")


def configure(connection: sqlite3.Connection, _: object) -> None:
    if not connection.execute("PRAGMA page_count").fetchone()[0]:  # this can be chosen only while the file is empty
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")  # in WAL mode, anything less can lose a commit to a power cut
    connection.execute("PRAGMA fullfsync = ON")  # on macOS, a plain fsync leaves the data in the drive's cache
    connection.execute(f"PRAGMA journal_size_limit = {WAL_BYTES}")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute("PRAGMA secure_delete = ON")  # so that an erased tenant's name is overwritten


def failure(cause: str) -> OperationalError:
    """The error that a driver would raise, so that callers treat it like any other failure of the database."""
    return OperationalError(None, None, OSError(cause))


class WriteLock:
    """Lets one thread of one process commit at a time, and keeps the others out until any WAL checkpoint is done too.

    SQLite's own lock covers the commit, but not the WAL checkpoint that may follow it. Versions 3.7.0 to 3.51.2 can
    lose commits when one connection commits as another begins a WAL checkpoint (the WAL-reset bug).
    """

    def __init__(self, file: Path) -> None:
        self._folder = file.parent  # locking the folder needs no new file, so it works on a full disk
        self._threads = threading.Lock()
        self._descriptor: int | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        deadline = time.monotonic() + LOCK_WAIT_SECONDS
        if not self._threads.acquire(timeout=LOCK_WAIT_SECONDS):
            raise failure("database is locked")
        try:
            descriptor = self._open()
            if not take_lock(descriptor, fcntl.LOCK_EX, deadline - time.monotonic()):
                raise failure("database is locked")
            try:
                yield
            finally:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        finally:
            self._threads.release()

    def close(self) -> None:
        with self._threads:
            if self._descriptor is not None:
                os.close(self._descriptor)
                self._descriptor = None

    def _open(self) -> int:
        if self._descriptor is None:
            try:
                self._descriptor = os.open(self._folder, os.O_RDONLY)
            except OSError as error:
                raise failure(str(error)) from error
        return self._descriptor


class FileWatch:
    """Notices when the database's files are deleted, moved or overwritten, which SQLite itself does not."""

    def __init__(self, file: Path, connection: Connection) -> None:
        """`connection` stays open from now on, so that SQLite never removes the -wal and -shm files by itself."""
        self._file, self._connection = file, connection
        self._identities = {path: _identity(path) for path in (str(file), f"{file}-wal", f"{file}-shm")}
        self._descriptor = os.open(file, os.O_RDONLY)
        self._lock = threading.Lock()
        self._changes, self._size, self._shrinks, self._application_id = 0, 0, 0, 0
        self.alarmed = False
        self.check()

    @staticmethod
    def mark(connection: Connection) -> None:
        """Gives the file a random application id, by which it can be told from a backup that is copied over it."""
        if not connection.exec_driver_sql("PRAGMA application_id").scalar():
            connection.exec_driver_sql(f"PRAGMA application_id = {1 + secrets.randbits(30)}")

    @staticmethod
    def shrinking(connection: Connection) -> str:
        """Returns the statement that tells a watching server that the smaller file to come is not an older copy."""
        shrinks = connection.exec_driver_sql("PRAGMA user_version").scalar_one()
        return f"PRAGMA user_version = {shrinks + 1}"

    def check(self) -> None:
        moved = next((path for path, identity in self._identities.items() if _identity(path) != identity), None)
        self.alarmed = bool(moved) or self._was_overwritten()
        if self.alarmed:
            raise failure(f"{moved or self._file} was deleted or replaced while the server was using it")

    def close(self) -> None:
        """Closing any descriptor of a file drops all of this process's locks on it, so SQLite's are closed first."""
        self._connection.invalidate()
        self._connection.close()
        os.close(self._descriptor)

    def _was_overwritten(self) -> bool:
        with self._lock:
            header = os.pread(self._descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0")
            page_size, changes, pages, shrinks, application_id = _HEADER.unpack(header)
            # An older copy of this file may differ only in its size. SQLite writes the header before it cuts the file.
            size = min(os.fstat(self._descriptor).st_size, pages * page_size)
            is_older = changes < self._changes or (shrinks, size) < (self._shrinks, self._size)
            if is_older or self._application_id not in (0, application_id):
                return True
            self._changes, self._size, self._shrinks, self._application_id = changes, size, shrinks, application_id
            return False


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)  # noqa: PTH116, because this runs for every transaction
    except OSError:
        return None
    return status.st_dev, status.st_ino
