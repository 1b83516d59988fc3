"""Connections and transactions that mean the same on SQLite and PostgreSQL."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from sqlalchemy import URL, Connection, create_engine, event, make_url
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, OperationalError

from tenure.engine.audit.errors import BadDatabaseUrl
from tenure.engine.audit.files import disk_is_full
from tenure.engine.audit.log import sqlite_file
from tenure.engine.audit.log.postgresql_commit import durable_transaction
from tenure.engine.audit.log.sqlite_file import LOCK_WAIT_SECONDS, FileWatch, WriteLock

_ADVISORY_LOCK = int.from_bytes(b"tenure")
_PARTS = int.from_bytes(b"tenu")  # the first half of the key of each part's lock

# The pool has no upper limit, so the log's writer never queues behind readers. Readers limit their own threads.
_OPTIONS = {"hide_parameters": True, "pool_size": 8, "max_overflow": -1}

# A broken connection to PostgreSQL must not hang this process.
_TIMEOUTS = {"connect_timeout": 5, "keepalives_idle": 5, "keepalives_interval": 2, "tcp_user_timeout": 15_000}


class Database:
    def __init__(self, url: str | URL) -> None:
        self.url = _parse(url)
        self.file = Path(self.url.database or "") if self.url.get_backend_name() == "sqlite" else None
        self._write_lock = self.file and WriteLock(self.file)
        self._watch: FileWatch | None = None
        # Transactions are begun by hand, below, because the drivers cannot say which kind they want.
        if self.file:
            arguments = {"timeout": LOCK_WAIT_SECONDS, "isolation_level": None}
            self._engine = create_engine(self.url, connect_args=arguments, **_OPTIONS)
            event.listen(self._engine, "do_connect", lambda *_: self._check_file())  # or SQLite would create a new file
            event.listen(self._engine, "connect", sqlite_file.configure)
            event.listen(self._engine, "handle_error", self._name_full_disk)
            return
        try:
            self._engine = create_engine(self.url, pool_pre_ping=True, connect_args=_TIMEOUTS, **_OPTIONS)
        except ImportError as error:
            raise BadDatabaseUrl("PostgreSQL needs its driver: install Tenure with the `postgres` extra.") from error

    def __str__(self) -> str:
        return str(self.file or self.url.render_as_string(hide_password=True))

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One consistent view of the database."""
        self._check_file()
        begin = "BEGIN" if self.file else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        with self._begin(begin) as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        """A transaction that is durable once the block ends, on any synchronous standbys too, as is all that it read.

        After an error it may or may not have been committed, and only a later `write` can vouch for what it left.
        """
        if not self._write_lock:
            with self._engine.connect() as connection, durable_transaction(connection):
                yield connection
            return
        if self._watch and self._watch.alarmed:
            self._check_file()
        with self._write_lock.held(), self._begin("BEGIN IMMEDIATE") as connection:
            yield connection
        self._check_file()

    @contextmanager
    def exclusive(self, part: int | None = None) -> Iterator[Connection]:
        """A `write` that waits for every other `exclusive`, as appending to the control chain must.

        On PostgreSQL, two that each name a different `part` do not wait for each other.
        """
        with self.write() as connection:
            if not self.file and part is None:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
            elif not self.file and part is not None:
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock_shared({_ADVISORY_LOCK})")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_PARTS}, {part % 2**31:d})")
            yield connection

    @contextmanager
    def maintenance(self) -> Iterator[Connection]:
        """A connection outside any transaction, as VACUUM needs. On SQLite it keeps all other writers waiting."""
        with self._write_lock.held() if self._write_lock else nullcontext(), self._engine.connect() as connection:
            yield connection if self.file else connection.execution_options(isolation_level="AUTOCOMMIT")

    @contextmanager
    def sole_archiver(self) -> Iterator[None]:
        """Waits until no other process is changing the archive, and keeps them out. A process that dies lets go."""
        if self.file:
            with self.file.with_name("archive.lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
            return
        with self.maintenance() as connection:
            connection.exec_driver_sql(f"SELECT pg_advisory_lock({_ADVISORY_LOCK + 1})")
            try:
                yield
            finally:
                connection.invalidate()  # closing the session releases the lock

    def size(self) -> int:
        """In bytes."""
        sqlite = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
        with self.read() as connection:
            query = sqlite if self.file else "SELECT pg_database_size(current_database())"
            return int(connection.exec_driver_sql(query).scalar_one())

    def watch(self) -> None:
        """From now on, every transaction fails if the open SQLite file has been deleted or replaced (A4)."""
        if self.file and not self._watch:
            with self.write() as connection:
                FileWatch.mark(connection)
            self.fold()
            self._watch = FileWatch(self.file, self._engine.connect())

    def fold(self) -> None:
        """Moves what SQLite has in its write-ahead file into the database file, as far as readers allow."""
        if self._write_lock:
            with self._write_lock.held(), self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(FULL)")

    def close(self) -> None:
        """SQLite folds its write-ahead file into the database as the last connection closes."""
        self._engine.dispose()
        if self._write_lock:
            self._write_lock.close()
        if self._watch:
            self._watch.close()
        self._watch = None

    def _check_file(self) -> None:
        if self._watch:
            self._watch.check()

    def _name_full_disk(self, context: ExceptionContext) -> None:
        """SQLite often reports a full disk as an I/O error, or as a file that cannot be opened."""
        is_operational = isinstance(context.sqlalchemy_exception, OperationalError)
        if self.file and is_operational and disk_is_full(self.file):
            raise sqlite_file.failure(
                f"the disk is full under {self.file} ({context.original_exception}), so nothing was changed. Free some "
                f"space there, but keep {self.file.name}-wal, which holds the newest records"
            )

    @contextmanager
    def _begin(self, statement: str) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            connection.exec_driver_sql(statement)
            yield connection


def _parse(url: str | URL) -> URL:
    advice = "Use sqlite:///PATH or postgresql://USER@HOST/NAME."
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError) as error:
        raise BadDatabaseUrl(f"The database URL cannot be parsed. {advice}") from error
    backend = parsed.get_backend_name()
    if backend in ("postgres", "postgresql"):
        return parsed.set(drivername="postgresql+psycopg")
    if backend != "sqlite":
        raise BadDatabaseUrl(f"{backend} databases are not supported. {advice}")
    if parsed.database in (None, "", ":memory:"):
        raise BadDatabaseUrl(f"The audit log must outlive the server, so it cannot be in memory. {advice}")
    return parsed.set(drivername="sqlite")
