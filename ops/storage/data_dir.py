"""The data directory: the database, the secrets, and the lock that makes one server its owner."""

import dataclasses
import fcntl
import secrets
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import URL

from tenure.engine.audit import control
from tenure.engine.audit.custody import (
    MARKER,
    Archive,
    CheckpointFolder,
    CursorSigner,
    Home,
    Keeper,
    Signer,
    keeping,
    record_place,
)
from tenure.engine.audit.errors import UNTIL_ACCEPTED, BadKey
from tenure.engine.audit.files import take_lock, write_file
from tenure.engine.audit.questions import Inquiry
from tenure.engine.audit.records.digests import Digests
from tenure.engine.audit.records.signing import key_id_of
from tenure.engine.audit.writing import Database
from tenure.migrations import schema
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.filling import require_finished
from tenure.ops.storage.locations import logged_checkpoints
from tenure.ops.storage.scratch_copy import scratch_copy, why_unwritable
from tenure.ops.storage.spread import over_cores

_KEY_BYTES = 32


class DataDirBusy(Exception):
    pass


class EvidenceLost(BadSettings):
    def __init__(self, problems: Sequence[str], parts: Sequence[str]) -> None:
        command = f"tenure audit accept-loss {' '.join(dict.fromkeys(parts))}"
        last_resort = (
            f"If that cannot be done, run `{command}` with the same storage flags. "
            "It records the loss in the log, and later answers say what it cost."
        )
        super().__init__("\n".join(["Evidence is missing.", *dict.fromkeys(problems), last_resort]))


class DataDir:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.path = settings.data_dir
        own = self.path / "tenure.db"
        self._url = settings.database_url or URL.create("sqlite", database=str(own))
        self._lock = self.path / "serve.lock"
        self.digest_key = self.path / "secrets" / "digest.key"
        # If --database-url names another database, this directory's checkpoints may belong to a different log.
        shared = bool(
            settings.database_url
            and not settings.checkpoint_dir
            and own.exists()
            and not settings.database_url.endswith(str(own))
        )
        self.checkpoints = CheckpointFolder(settings.checkpoint_dir or self.path / "checkpoints", shared=shared)
        self.signer = Signer(self.path / "secrets" / "signing.key", self.checkpoints.key_folder)

    @contextmanager
    def database(self, *, create: bool, even_if_lost: bool = False) -> Iterator[Database]:
        """Opens the database and migrates its schema. Without `create`, the database must already exist."""
        file, has_history = Database(self._url).file, not self.checkpoints.shared and self.checkpoints.files()
        if create and file and not file.exists() and has_history and not even_if_lost:
            raise EvidenceLost([self.database_is_lost(file)], ["database"])
        with self._open(self._url, create) as database:
            yield database

    def database_is_lost(self, database: object) -> str:
        return (
            f"{self.checkpoints.path} holds the checkpoints of a log that is not in {database}. Restore the database "
            "from a backup, or give the right --database-url. A new log needs a --data-dir of its own."
        )

    @contextmanager
    def readable(self) -> Iterator[tuple[Database, str | None]]:
        """Yields the database and None, or, if it cannot or must not be written, a scratch copy and the reason why.

        Even a query needs to write: SQLite creates its -wal and -shm files, and replay stores verdicts.
        """
        url, file = self._url, Database(self._url).file
        with ExitStack() as stack:
            reason = why_unwritable(file) if file and file.exists() else None
            if file and reason:
                url = URL.create("sqlite", database=str(stack.enter_context(scratch_copy(file, reason))))
            yield stack.enter_context(self._open(url, create=False)), reason

    @contextmanager
    def changing(self, actor: str, *, create: bool) -> Iterator[control.Change]:
        with self.database(create=create) as database, self.located(database).home(database).change(actor) as change:
            yield change

    @contextmanager
    def inquiry(self, actor: str, pinned_keys: Sequence[Path] = ()) -> Iterator[Inquiry]:
        if self.settings.checkpoint_dir and not self.checkpoints.path.is_dir():
            raise BadSettings(f"--checkpoint-dir is {self.checkpoints.path}, which is not a folder.")
        with self.readable() as (database, reason):
            located, caveats = self.located(database), []
            inquiry = located.inquiry_into(database, actor, pinned_keys)
            if (logged := located.checkpoints.path) != self.checkpoints.path:
                caveats.append(f"The checkpoints are from {logged}, on the log's own word. Give --checkpoint-dir.")
            if reason:
                caveats.insert(0, f"The database is {reason}, so this question was not recorded in it.")
                inquiry = dataclasses.replace(inquiry, original=str(Database(self._url)), may_be_live=False, home=None)
            elif copied := located.home(database).why_a_copy():
                caveats.append(f"{copied} {UNTIL_ACCEPTED}")
            yield dataclasses.replace(inquiry, caveats=caveats)

    def inquiry_into(self, database: Database, actor: str, pinned_keys: Sequence[Path] = ()) -> Inquiry:
        """Builds an Inquiry with whichever secret keys can be read. Most queries need none of them."""
        checkpoints, digests, key = dataclasses.replace(self.checkpoints, pinned_keys=pinned_keys), None, None
        with suppress(BadSettings):
            digests = self.digests()
        with suppress(BadKey):
            key = self.signer.key()
        return Inquiry(
            database,
            checkpoints,
            actor,
            CursorSigner(key, checkpoints.public_keys),
            digests,
            may_be_live=not (checkpoints.label() or self._is_known_to_be_stopped(database)),
            archive=dataclasses.replace(self.archive(), public_keys=checkpoints.public_keys),
            spread=over_cores,
            home=self.home(database),
        )

    def archive(self) -> Archive:
        return Archive(self.path / "archive", self.checkpoints.public_keys, self.settings.archive_dir)

    def home(self, database: Database) -> Home:
        return Home(self.path, database, self.checkpoints, self.archive())

    def located(self, database: Database) -> "DataDir":
        """The same directory, with the checkpoints where the log says that they are, unless a flag says so."""
        if self.settings.checkpoint_dir or not (folder := logged_checkpoints(database, self.path)):
            return self
        return DataDir(self.settings.model_copy(update={"checkpoint_dir": folder}))

    @contextmanager
    def keeper(self, actor: str) -> Iterator[Keeper]:
        """For the commands that remove something from the log, which only its original may do."""
        self.require_no_snapshot()
        with self.database(create=False) as database:
            (located := self.located(database)).home(database).require_original()
            with located.keeper_of(database, actor) as keeper:
                yield keeper

    def keeper_of(self, database: Database, actor: str) -> AbstractContextManager[Keeper]:
        self.create_first_keys(database)
        if key_id_of(self.signer.key().public_key()) not in self.checkpoints.public_keys():
            raise BadKey(f"{self.signer.private_file} is not among the keys in {self.checkpoints.key_folder}.")
        return keeping(self.inquiry_into(database, actor), self.archive(), self.signer)

    def create_first_keys(self, database: Database) -> None:
        """Does nothing once a server has run, because a key that is missing then has been lost."""
        with database.read() as connection:
            if control.registrations(connection):
                return
        self.create()
        self.create_digest_key()
        if not self.signer.private_file.exists():
            self.signer.rotate(replace=False)
        self.signer.publish(self.signer.key())

    def require_no_snapshot(self) -> None:
        if (self.path / MARKER).exists():
            raise BadSettings(f"{self.path} is a snapshot, which is never changed. Give the server's --data-dir.")

    @contextmanager
    def _open(self, url: str | URL, create: bool) -> Iterator[Database]:
        require_finished(self.path)
        with closing(Database(url)) as database:
            if create:
                self.create()
                if database.file and not database.file.exists():  # touching an open database would drop its locks
                    database.file.touch(0o600)
            missing = BadSettings(f"There is no Tenure database at {database}. Check --data-dir or --database-url.")
            if database.file and not database.file.exists():
                raise missing
            with database.read() as connection:
                version = schema.stored_version(connection)
            if version is None and not create:
                raise missing
            if version != schema.VERSIONS[-1]:
                self._upgrade(database)
            yield database

    def _upgrade(self, database: Database) -> None:
        """An older format did not record its place, so it is taken as the original, unless it is a backup."""
        with database.exclusive() as connection:
            schema.upgrade(connection)
            # Format 1 did not label a backup. But it has served without leaving a lock, which no original has.
            is_inside = database.file is not None and database.file.parent == self.path
            is_backup = is_inside and not self._lock.exists() and bool(control.registrations(connection))
            record_place(connection, None if is_backup else database, if_unknown=True)

    def has_database(self) -> bool:
        try:
            with self.database(create=False):
                return True
        except BadSettings:
            return False

    def digests(self) -> Digests:
        try:
            key = self.digest_key.read_bytes()
        except OSError as error:
            raise BadSettings(f"{self.digest_key} cannot be read: {error.strerror}.") from error
        if len(key) != _KEY_BYTES:
            raise BadSettings(f"{self.digest_key} should hold {_KEY_BYTES} bytes, and holds {len(key)}.")
        return Digests(key)

    def create_digest_key(self, *, unless_usable: bool = False) -> None:
        """Keeps an existing key, except that with `unless_usable` a key of the wrong length is replaced."""
        if not self.digest_key.exists() or (unless_usable and self.digest_key.stat().st_size != _KEY_BYTES):
            write_file(self.digest_key, secrets.token_bytes(_KEY_BYTES), replace=unless_usable)

    @contextmanager
    def serving(self, *, shared: bool = False) -> Iterator[None]:
        """Holds the server's lock. The OS releases it when its holder dies, so taking it proves the last server dead.

        A cluster's gateways take it with `shared`, which keeps out only a process that needs it exclusively.
        """
        if not self._lock.exists() and (self.path / "tenure.db").exists():
            self.has_database()  # an upgrade must see that there was no lock
        require_finished(self.path)
        self.create()
        with self._lock.open("a") as lock:
            # Wait briefly, because a command that checks for a running server holds the lock for an instant.
            if not take_lock(lock.fileno(), fcntl.LOCK_SH if shared else fcntl.LOCK_EX, seconds=0.5):
                raise DataDirBusy(f"Another server is using {self.path}. Stop it, or give this one its own --data-dir.")
            yield

    def _is_known_to_be_stopped(self, database: Database) -> bool:
        """A free lock proves this only for a database inside this directory. Any other may have a server elsewhere."""
        with suppress(OSError), self._lock.open() as lock:
            is_inside = database.file is not None and database.file.parent == self.path
            return is_inside and take_lock(lock.fileno(), fcntl.LOCK_EX, seconds=0.02)
        return False

    def create(self) -> None:
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()):  # an empty directory is made private, but one in use keeps its mode
                with suppress(PermissionError):
                    self.path.chmod(0o700)
            (self.path / "secrets").mkdir(0o700, exist_ok=True)
        except OSError as error:
            raise BadSettings(f"Cannot use {self.path} as the data directory: {error.strerror}.") from error
