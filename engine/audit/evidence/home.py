"""The one rule for whether a data directory is its log's original (A10), and what keeps it so.

A copy does not know what happened after it was taken. Until an operator accepts it, it answers questions, but it serves
nobody, removes nothing, and writes nothing to the checkpoints or the archive, which it may share with the original.
"""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tenure.engine.audit.archive.folder import LogFolder
from tenure.engine.audit.archive.reader import Archive
from tenure.engine.audit.errors import BadKey, NotTheOriginal, cause_of
from tenure.engine.audit.evidence import restrictions
from tenure.engine.audit.evidence.checkpoints import CheckpointFolder, CheckpointWriter
from tenure.engine.audit.evidence.coverage import Coverage
from tenure.engine.audit.evidence.orphans import Orphans, find_orphans
from tenure.engine.audit.evidence.restrictions import Revision
from tenure.engine.audit.evidence.secret_keys import SecretKeys, Signer
from tenure.engine.audit.evidence.survey import Survey, survey
from tenure.engine.audit.log import control
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.place import Birth, is_in_its_place
from tenure.engine.audit.log.store import log_id
from tenure.engine.audit.records.actions import HoldPlaced
from tenure.verify.signatures import key_id_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Home:
    """A log's data directory, and the places outside its database where it keeps evidence."""

    path: Path
    database: Database
    checkpoints: CheckpointFolder
    archive_dir: str | None = None  # as --archive-dir gives it
    gateway: str | None = None  # tells this server from the log's other gateways, if it is one of a cluster

    @property
    def archive(self) -> Archive:
        return Archive(self.path / "archive", self.checkpoints.public_keys, self.archive_dir)

    @property
    def keys(self) -> SecretKeys:
        return SecretKeys(self.path, self.checkpoints.key_folder)

    def published_signer(self) -> Signer:
        """Raises unless what it signs could be verified."""
        if key_id_of((signer := self.keys.signer).key().public_key()) not in self.checkpoints.public_keys():
            raise BadKey(f"{signer.private_file} is not among the keys in {self.checkpoints.key_folder}.")
        return signer

    def instance(self) -> str:
        """A name that lasts across restarts, by which a server knows its own dead predecessors."""
        return self.keys.digests().instance() + (f"@{self.gateway}" if self.gateway else "")

    def create_first_keys(self) -> None:
        """Does nothing once a server has run, because a key that is missing then has been lost."""
        with self.database.read() as connection:
            has_served = bool(control.registrations(connection))
        if not has_served:
            self.keys.create_missing()

    @property
    def spare_checkpoint(self) -> Path:
        return self.path / "last-checkpoint.json"

    @property
    def own_checkpoints(self) -> CheckpointFolder:
        """A backup has its checkpoints and its label here, whichever folder it is told to use."""
        return CheckpointFolder(self.path / "checkpoints")

    @property
    def _mark(self) -> Path:
        return self.path / "original.mark"

    def why_a_copy(self) -> str | None:
        if self.own_checkpoints.label() or self.checkpoints.label():
            return f"{self.path} is a backup or a snapshot."
        if not is_in_its_place(self.database):
            return f"The database {self.database} is a copy, or was restored or moved from another disk or server."
        with suppress(FileNotFoundError), self._mark.open() as mark:
            # A power cut may leave the mark empty, which says nothing.
            if (written := mark.read()) and not Birth.of(mark.fileno()).is_written_as(written):
                advice = "" if self.database.file else " A further gateway needs a copy of secrets/ alone."
                return f"{self.path} is a copy, or was restored or moved from another disk.{advice}"
        return None

    def why_not_the_original(self, found: Survey) -> str | None:
        """Besides a copy, this finds a database that was put back in place, if anything outside it knows better."""
        if reason := self.why_a_copy():
            return reason
        if (orphans := self.orphans(found)) and orphans.ends_early and not _are_admitted(found, orphans):
            return (
                f"{self.database} lacks records that {min(orphans.kept_lines)} has signed, so it was restored or cut."
            )
        if restrictions.unknown_to(self.database, shelf := self.shelf(self.checkpoints)):
            return f"{self.database} lacks restrictions that are kept in {shelf.location}, so it was restored or cut."
        return None

    def require_original(self) -> None:
        if reason := self.why_not_the_original(found := survey(self.database, self.checkpoints)):
            raise NotTheOriginal(reason)
        # The restore may have been accepted without this folder of checkpoints, or have been killed near its end.
        if (orphans := self.orphans(found)) and _are_admitted(found, orphans):
            orphans.set_aside()

    def orphans(self, found: Survey) -> Orphans | None:
        return find_orphans(self.database, found, self.checkpoints, self.spare_checkpoint)

    def checkpoint_writer(self, chain: int) -> CheckpointWriter:
        with self.database.read() as connection:
            name = log_id(connection)
        return CheckpointWriter(self.checkpoints, self.keys.signer, name, chain, self.spare_checkpoint)

    def renew_mark(self) -> None:
        """Replaces the file that holds its own birth, which no copy of that file can match.

        This follows each checkpoint and restriction, so that an older copy is noticed even if it overwrites the files.
        """
        with tempfile.NamedTemporaryFile("w", dir=self.path, prefix=f".{self._mark.name}-", delete=False) as draft:
            os.fchmod(draft.fileno(), 0o644)
            draft.write(str(Birth.of(draft.fileno())))
        Path(draft.name).replace(self._mark)

    def shelf(self, checkpoints: CheckpointFolder) -> LogFolder:
        """Where restrictions are kept beside those checkpoints."""
        with self.database.read() as connection:
            return LogFolder(str(checkpoints.path / "restrictions"), log_id(connection))

    @contextmanager
    def change(self, actor: str) -> Iterator[control.Change]:
        """Like `control.change`, but a restriction that it imposes is also outside the database when it returns."""
        with control.change(self.database, actor) as change:
            before = Revision.of(change.connection)
            yield change
        self.keep_restrictions(before)

    def keep_restrictions(self, kept: Revision | None = None) -> Revision | None:
        """Brings their files up to date from the revision `kept`, and returns the one that they are then at."""
        with self.database.read() as connection:
            revision = Revision.of(connection)
        if revision == kept or self.why_a_copy():
            return revision
        try:
            self._keep_beside_checkpoints()
            if not kept or revision.holds != kept.holds:
                self._keep_with_archive()
        except OSError as error:
            log.warning(
                "The restrictions are in force, but could not be kept outside the database, so a restore could undo "
                "them. %s. The next start of a server tries again.",
                cause_of(error).rstrip("."),
            )
        return revision

    def _keep_beside_checkpoints(self) -> None:
        with self.database.read() as connection:
            servers = [boot for boot in control.registrations(connection) if boot.serves]
        if servers and not self.checkpoints.path.is_dir():  # making it would hide that the checkpoints are gone
            if all(boot.end for boot in servers):  # otherwise a server on another host keeps them
                raise OSError(f"There is no folder {self.checkpoints.path}")
        elif restrictions.keep(self.database, self.shelf(self.checkpoints)) and self.path.is_dir():
            self.renew_mark()

    def _keep_with_archive(self) -> None:
        with self.database.read() as connection:
            catalog, folder = self.archive.open(connection)
        if catalog.retained and folder.location != str(self.archive.default):
            if not folder.sizes():
                raise OSError(f"The archive is not in {folder.location}")
            restrictions.keep(self.database, folder, only=HoldPlaced)


def _are_admitted(found: Survey, orphans: Orphans) -> bool:
    return Coverage.of(found, live=False).admits_loss_of(orphans.period)
