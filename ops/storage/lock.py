"""The lock that makes one server the owner of a data directory."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tenure.engine.audit.custody import create_data_dir
from tenure.engine.audit.files import take_lock
from tenure.engine.audit.writing import Database
from tenure.ops.settings import Settings
from tenure.ops.storage.filling import require_finished
from tenure.ops.storage.opening import LOCK_FILE, has_database


@contextmanager
def server_lock(settings: Settings, *, shared: bool = False) -> Iterator[None]:
    """Holds the server's lock. The OS releases it when its holder dies, so taking it proves the last server dead.

    A cluster's gateways take it with `shared`, which keeps out only a process that needs it exclusively.
    """
    path = settings.data_dir
    if not (path / LOCK_FILE).exists() and (path / "tenure.db").exists():
        has_database(settings)  # an upgrade must see that there was no lock
    require_finished(path)
    create_data_dir(path)
    with (path / LOCK_FILE).open("a") as lock:
        # Wait briefly, because a command that checks for a running server holds the lock for an instant.
        if not take_lock(lock.fileno(), fcntl.LOCK_SH if shared else fcntl.LOCK_EX, seconds=0.5):
            raise OSError(f"Another server is using {path}. Stop it, or give this one its own --data-dir.")
        yield


def is_known_to_be_stopped(path: Path, database: Database) -> bool:
    """A free lock proves this only for a database inside this directory. Any other may have a server elsewhere."""
    with suppress(OSError), (path / LOCK_FILE).open() as lock:
        is_inside = database.file is not None and database.file.parent == path
        return is_inside and take_lock(lock.fileno(), fcntl.LOCK_EX, seconds=0.02)
    return False
