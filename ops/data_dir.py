"""The data directory: the database, the secrets, and the lock that makes one server its owner."""

import dataclasses
import fcntl
import hashlib
import os
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from sqlalchemy import URL

from tenure.engine.audit import control
from tenure.engine.audit.database import Database
from tenure.engine.audit.digests import Digests
from tenure.engine.audit.evidence.checkpoints import CheckpointFolder
from tenure.engine.audit.evidence.signing import Signer
from tenure.engine.audit.files import write_file
from tenure.engine.audit.questions.inquiry import Inquiry
from tenure.migrations import schema
from tenure.ops.scratch_copy import LOCKED, copy_database, why_unwritable
from tenure.ops.settings import BadSettings, Settings

_KEY_BYTES = 32


class DataDirBusy(Exception):
    pass


class DataDir:
    def __init__(self, settings: Settings) -> None:
        self.path = settings.data_dir
        own = self.path / "tenure.db"
        self._url = settings.database_url or URL.create("sqlite", database=str(own))
        self._digest_key = self.path / "secrets" / "digest.key"
        # Given another database, this directory's own checkpoints are no evidence against it.
        shared = bool(
            settings.database_url
            and not settings.checkpoint_dir
            and own.exists()
            and not settings.database_url.endswith(str(own))
        )
        self.checkpoints = CheckpointFolder(settings.checkpoint_dir or self.path / "checkpoints", shared=shared)
        self._named_checkpoints = settings.checkpoint_dir is not None
        self._url_digest = hashlib.sha256(str(self._url).encode(errors="replace")).hexdigest()
        self.signer = Signer(self.path / "secrets" / "signing.key", self.checkpoints.key_folder)

    @contextmanager
    def database(self, *, create: bool) -> Iterator[Database]:
        """Opens the database and brings it up to date. Without `create`, it must already exist."""
        with self._open(self._url, create) as database:
            yield database

    @contextmanager
    def inquiry(self, actor: str, pinned_keys: Sequence[Path] = ()) -> Iterator[Inquiry]:
        """Replay needs somewhere to write, so a database that cannot or must not be written is copied first."""
        if self._named_checkpoints and not self.checkpoints.path.is_dir():
            raise BadSettings(f"--checkpoint-dir is {self.checkpoints.path}, which is not a folder.")
        url, original, caveats, file = self._url, None, [], Database(self._url).file
        with ExitStack() as stack:
            if file and file.exists() and (reason := why_unwritable(file)):
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "tenure.db")
                copy_database(file, copy, in_use=reason == LOCKED)
                url, original = URL.create("sqlite", database=str(copy)), str(file)
                caveats.append(f"The database is {reason}, so this question was not recorded in it.")
            inquiry = self.inquiry_into(stack.enter_context(self._open(url, create=False)), actor)

            checkpoints = dataclasses.replace(self.checkpoints, pinned_keys=pinned_keys)
            if not (self._named_checkpoints or checkpoints.files()) and (
                logged := _logged_checkpoints(inquiry.database)
            ):
                checkpoints = dataclasses.replace(checkpoints, path=logged)
                caveats.append(f"The checkpoints are from {logged}, on the log's own word. Give --checkpoint-dir.")
            yield dataclasses.replace(inquiry, checkpoints=checkpoints, original=original, caveats=caveats)

    def inquiry_into(self, database: Database, actor: str) -> Inquiry:
        digests = self.digests() if os.access(self._digest_key, os.R_OK) else None
        return Inquiry(database, self.checkpoints, actor, digests, live=self._is_served())

    @contextmanager
    def _open(self, url: str | URL, create: bool) -> Iterator[Database]:
        with closing(Database(url)) as database:
            if create:
                self.create()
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

    def has_database(self) -> bool:
        try:
            with self.database(create=False):
                return True
        except BadSettings:
            return False

    def digests(self) -> Digests:
        path = self._digest_key
        if not path.exists():
            write_file(path, secrets.token_bytes(_KEY_BYTES))
        key = path.read_bytes()
        if len(key) != _KEY_BYTES:
            raise BadSettings(f"{path} should hold {_KEY_BYTES} bytes, and holds {len(key)}. Restore it from a backup.")
        return Digests(key)

    @contextmanager
    def serving(self, *, shared: bool = False) -> Iterator[None]:
        """The system drops this lock when its holder dies, so taking it proves that the last server is dead.

        A cluster's gateways may share it, and keep out only a server that needs it alone.
        """
        self.create()
        with (self.path / "serve.lock").open("a") as lock:
            if not _take(lock, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, tries=25):
                raise DataDirBusy(f"Another server is using {self.path}. Stop it, or give this one its own --data-dir.")
            lock.truncate(0)
            print(self._url_digest, end="", file=lock, flush=True)  # which database it serves
            yield

    def _is_served(self) -> bool:
        with suppress(OSError), (self.path / "serve.lock").open() as lock:
            return lock.read() == self._url_digest and not _take(lock, fcntl.LOCK_EX, tries=2)
        return False

    def create(self) -> None:
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()):  # made for us. One that is in use keeps the mode it was given.
                with suppress(PermissionError):
                    self.path.chmod(0o700)
            (self.path / "secrets").mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise BadSettings(f"Cannot use {self.path} as the data directory: {error.strerror}.") from error


def _take(lock: IO[str], mode: int, tries: int) -> bool:
    for _ in range(tries):  # a command that only looks at the lock holds it for an instant
        with suppress(BlockingIOError):
            fcntl.flock(lock, mode | fcntl.LOCK_NB)
            return True
        time.sleep(0.02)
    return False


def _logged_checkpoints(database: Database) -> Path | None:
    with database.read() as connection:
        boots = control.registrations(connection)
    settings = boots[-1].detail.get("settings") if boots else None
    folder = settings.get("checkpoint_dir") if isinstance(settings, dict) else None
    return Path(folder) if isinstance(folder, str) and Path(folder).is_dir() else None


def require_empty(folder: Path) -> None:
    """Makes the folder if need be, private to its owner."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadSettings(f"{folder} must be a new or empty folder, so that nothing is overwritten or mixed in.")
    folder.mkdir(0o700, parents=True, exist_ok=True)
