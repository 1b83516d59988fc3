"""The data directory: the database, the secrets, and the lock that makes one server its owner."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import URL

from tenure.engine.audit.database import Database
from tenure.engine.audit.digests import Digests
from tenure.migrations import schema
from tenure.ops.settings import BadSettings, Settings

_KEY_BYTES = 32


class DataDirBusy(Exception):
    pass


class DataDir:
    def __init__(self, settings: Settings) -> None:
        self.path = settings.data_dir
        self._url = settings.database_url or URL.create("sqlite", database=str(self.path / "tenure.db"))

    @contextmanager
    def database(self, *, create: bool) -> Iterator[Database]:
        """Opens the database and brings it up to date. Without `create`, it must already exist."""
        with closing(Database(self._url)) as database:
            if create:
                self._create()
                if database.file and not database.file.exists():  # closing a file that SQLite has open drops its locks
                    database.file.touch(0o600)
            missing = BadSettings(f"There is no Tenure database at {database}. Check --data-dir or --database-url.")
            if database.file and not database.file.exists():
                raise missing
            with database.read() as connection:
                version = schema.stored_version(connection)
            if version is None and not create:
                raise missing
            if version != schema.VERSIONS[-1]:
                with database.exclusive() as connection:
                    schema.upgrade(connection)
            yield database

    def digests(self) -> Digests:
        path = self.path / "secrets" / "digest.key"
        if not path.exists():
            write_once(path, secrets.token_bytes(_KEY_BYTES))
        key = path.read_bytes()
        if len(key) != _KEY_BYTES:
            raise BadSettings(f"{path} should hold {_KEY_BYTES} bytes, and holds {len(key)}. Restore it from a backup.")
        return Digests(key)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """The system drops this lock when its holder dies, so taking it proves that the last server is dead."""
        self._create()
        with (self.path / "serve.lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise DataDirBusy(
                    f"Another server is using {self.path}. Stop it, or give this one its own --data-dir."
                ) from error
            yield

    def _create(self) -> None:
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()):  # made for us. One that is in use keeps the mode it was given.
                with suppress(PermissionError):
                    self.path.chmod(0o700)
            (self.path / "secrets").mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise BadSettings(f"Cannot use {self.path} as the data directory: {error.strerror}.") from error


def write_once(path: Path, content: bytes) -> None:
    """The file appears whole, durable and private. If another process got there first, its file stays."""
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
