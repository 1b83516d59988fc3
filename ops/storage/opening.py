"""Opens a data directory: takes its server's lock, opens its database, and migrates the schema."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import URL

from tenure.engine.audit import control
from tenure.engine.audit.custody import Home, create_data_dir, database_is_lost, record_place
from tenure.engine.audit.errors import EvidenceLost
from tenure.engine.audit.files import take_lock
from tenure.engine.audit.records.versions import SCHEMA_VERSION
from tenure.engine.audit.writing import Database
from tenure.migrations import schema
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import checkpoints_of, database_url, home_of
from tenure.ops.storage.filling import require_finished
from tenure.ops.storage.scratch_copy import scratch_copy, why_unwritable

_LOCK_FILE = "serve.lock"


@contextmanager
def open_database(settings: Settings, *, create: bool, even_if_lost: bool = False) -> Iterator[Database]:
    """Without `create`, the database must already exist."""
    file, checkpoints = Database(url := database_url(settings)).file, checkpoints_of(settings)
    if create and file and not file.exists() and not checkpoints.shared and checkpoints.files() and not even_if_lost:
        raise EvidenceLost([database_is_lost(checkpoints, file)], ["database"])
    with _open(settings.data_dir, url, create) as database:
        yield database


@contextmanager
def open_home(settings: Settings, *, create: bool = False) -> Iterator[Home]:
    with open_database(settings, create=create) as database:
        yield home_of(settings, database)


@contextmanager
def readable(settings: Settings) -> Iterator[tuple[Database, str | None]]:
    """Yields the database and None, or, if it cannot or must not be written, a scratch copy and the reason why.

    Even a query needs to write: SQLite creates its -wal and -shm files, and replay stores verdicts.
    """
    file = Database(url := database_url(settings)).file
    with ExitStack() as stack:
        reason = why_unwritable(file) if file and file.exists() else None
        if file and reason:
            url = URL.create("sqlite", database=str(stack.enter_context(scratch_copy(file, reason))))
        yield stack.enter_context(_open(settings.data_dir, url, create=False)), reason


def has_database(settings: Settings) -> bool:
    try:
        with open_database(settings, create=False):
            return True
    except BadSettings:
        return False


@contextmanager
def server_lock(settings: Settings, *, shared: bool = False) -> Iterator[None]:
    """Holds the server's lock. The OS releases it when its holder dies, so taking it proves the last server dead.

    A cluster's gateways take it with `shared`, which keeps out only a process that needs it exclusively.
    """
    path = settings.data_dir
    if not (path / _LOCK_FILE).exists() and (path / "tenure.db").exists():
        has_database(settings)  # an upgrade must see that there was no lock
    require_finished(path)
    create_data_dir(path)
    with (path / _LOCK_FILE).open("a") as lock:
        # Wait briefly, because a command that checks for a running server holds the lock for an instant.
        if not take_lock(lock.fileno(), fcntl.LOCK_SH if shared else fcntl.LOCK_EX, seconds=0.5):
            raise OSError(f"Another server is using {path}. Stop it, or give this one its own --data-dir.")
        yield


def is_known_to_be_stopped(path: Path, database: Database) -> bool:
    """A free lock proves this only for a database inside this directory. Any other may have a server elsewhere."""
    with suppress(OSError), (path / _LOCK_FILE).open() as lock:
        is_inside = database.file is not None and database.file.parent == path
        return is_inside and take_lock(lock.fileno(), fcntl.LOCK_EX, seconds=0.02)
    return False


@contextmanager
def _open(path: Path, url: str | URL, create: bool) -> Iterator[Database]:
    require_finished(path)
    with closing(Database(url)) as database:
        if create:
            create_data_dir(path)
            if database.file and not database.file.exists():  # touching an open database would drop its locks
                database.file.touch(0o600)
        missing = BadSettings(f"There is no Tenure database at {database}. Check --data-dir or --database-url.")
        if database.file and not database.file.exists():
            raise missing
        with database.read() as connection:
            version = schema.stored_version(connection)
        if version is None and not create:
            raise missing
        if version != SCHEMA_VERSION:
            _upgrade(path, database)
        yield database


def _upgrade(path: Path, database: Database) -> None:
    """An older format did not record its place, so it is taken as the original, unless it is a backup."""
    with database.exclusive() as connection:
        schema.upgrade(connection)
        # Format 1 did not label a backup. But it has served without leaving a lock, which no original has.
        is_inside = database.file is not None and database.file.parent == path
        is_backup = is_inside and not (path / _LOCK_FILE).exists() and bool(control.registrations(connection))
        record_place(connection, None if is_backup else database, if_unknown=True)
