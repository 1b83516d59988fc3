"""Accepts a copy as the log from now on (A10), and applies again the restrictions that outlived it (A11)."""

import shutil
from contextlib import suppress
from typing import Any

from tenure.engine.audit import control
from tenure.engine.audit.archive.folder import ArchiveFolder, LogFolder
from tenure.engine.audit.control import active_holds
from tenure.engine.audit.custody import CheckpointFolder, record_place, survey
from tenure.engine.audit.errors import BadKey, cause_of
from tenure.engine.audit.evidence import restrictions
from tenure.engine.audit.evidence.coverage import Coverage
from tenure.engine.audit.evidence.orphans import find_orphans
from tenure.engine.audit.evidence.restores import record_restore
from tenure.engine.audit.evidence.restrictions import UnreadableRestriction
from tenure.engine.audit.records.actions import (
    BackupRestored,
    LossAccepted,
    SegmentRewritten,
    SigningKeyRotated,
    TenantErased,
)
from tenure.engine.audit.records.signing import key_id_of
from tenure.engine.audit.retention.renaming import follow_rewriting
from tenure.engine.audit.times.clock import iso
from tenure.engine.audit.writing import Database
from tenure.gateway.tenancy import carrying
from tenure.ops.settings import BadSettings
from tenure.ops.storage.data_dir import DataDir
from tenure.ops.storage.locations import every_checkpoint_folder
from tenure.ops.storage.lost_evidence import Part, find_losses, rotate_signing_key

_NOT_CARRIED = SegmentRewritten, UnreadableRestriction


class _DryRun(Exception):
    """Undoes a transaction that was only tried."""


class Restoring:
    """Looking changes nothing. It reads the places that the original used too, as far as they are in reach."""

    def __init__(self, data_dir: DataDir, database: Database) -> None:
        self._data_dir = data_dir
        self._database = database
        self._home = home = data_dir.home(database)
        # A backup's own checkpoints agree with it, whichever folder it is to use from now on.
        self._own = home.own_checkpoints if home.own_checkpoints.label() else data_dir.checkpoints
        self._found = survey(database, self._own)
        self.why = home.why_not_the_original(self._found)
        coverage = Coverage.of(self._found, live=False)
        self.through = coverage.through
        if (orphans := home.orphans(self._found)) and not coverage.admits_loss_of(orphans.period):
            self.through = min(self.through or 0, (orphans.period.since or 1) - 1) or None
        self.warnings: list[str] = []

        places = sorted(every_checkpoint_folder(database) | {data_dir.checkpoints.path})
        self._folders = list(map(CheckpointFolder, places))
        self.shelves = [*map(home.shelf, self._folders), *self._archives()]
        later = restrictions.unknown_to(database, *self.shelves)
        with database.read() as connection:
            self.later = carrying.with_own_pseudonyms(connection, later)

    def preview(self) -> dict[str, Any]:
        """What would be applied again, and what would be live afterwards."""
        with suppress(_DryRun), control.change(self._database, "nobody") as change:
            applied = carrying.described(change.connection, self.later)
            self._carry(change)
            live = carrying.live(change.connection)
            raise _DryRun
        live["signing_key"] = None if self._key_is_lost() or self._key_is_retired() else self._key_id()
        return {"applied_again": applied, "live": live}

    def accept(self, actor: str, reason: str, *, nothing_ran: bool) -> None:
        """The folder stops being a copy last, so a run that is killed is finished by the next."""
        data_dir, home = self._data_dir, self._home
        self._require_no_later_hold()
        if nothing_ran:
            self._require_no_sign_of_life()
        self._bring_checkpoints()
        missing_files = self._bring_archive()
        data_dir.create_first_keys(self._database)
        accepted = BackupRestored(
            through=self.through,
            nothing_ran=nothing_ran,
            reason=reason,
            data_dir=str(data_dir.path),
            checkpoint_dir=str(data_dir.checkpoints.path) if data_dir.settings.checkpoint_dir else None,
            missing_files=missing_files,
            restrictions=tuple(each.id for each in self.later if isinstance(each.action, _NOT_CARRIED)),
        )
        key_is_lost, key_is_retired = self._key_is_lost(), self._key_is_retired()
        with control.change(self._database, actor) as change:
            self._carry(change)
            if key_is_lost:
                change.record(LossAccepted(Part.SIGNING_KEY.value, reason))
            if key_is_lost or key_is_retired:
                rotate_signing_key(change, data_dir)
            data_dir.signer.publish(data_dir.signer.key())
            record_restore(change, data_dir.signer, accepted)
        self._carry_erasures(actor)

        if orphans := home.orphans(survey(self._database, home.checkpoints)):
            orphans.set_aside()
        with self._database.write() as connection:
            record_place(connection, self._database)
        for folder in (home.own_checkpoints, home.checkpoints):
            folder.label_file.unlink(missing_ok=True)
        home.renew_mark()
        home.keep_restrictions()

    def _archives(self) -> list[LogFolder]:
        """The archive that this copy uses, and the one that the original did, which is where its holds are."""
        with self._database.read() as connection:
            catalog, folder = self._home.archive.open(connection)
        reachable: list[LogFolder] = []
        for location in dict.fromkeys(filter(None, (folder.location, catalog.location))):
            try:
                (archive := LogFolder(location, self._found.log)).sizes()
                reachable.append(archive)
            except OSError as error:
                self.warnings.append(f"The holds that are kept in {location} cannot be read: {cause_of(error)}.")
        return reachable

    def _carry(self, change: control.Change) -> None:
        """An erased tenant was closed first, so this stops it too. Its erasure must wait for the archive."""
        for restriction in self.later:
            if not isinstance(restriction.action, (TenantErased, *_NOT_CARRIED)):
                carrying.carry(change, restriction)

    def _carry_erasures(self, actor: str) -> None:
        if not any(isinstance(each.action, TenantErased | SegmentRewritten) for each in self.later):
            return
        with self._data_dir.keeper_of(self._database, actor) as keeper:
            for rewriting in (each.action for each in self.later if isinstance(each.action, SegmentRewritten)):
                follow_rewriting(keeper, rewriting, self._data_dir.checkpoints.public_keys())
            for each in (each for each in self.later if isinstance(each.action, TenantErased)):
                self.warnings += carrying.carry_erasure(keeper, each)

    def _key_id(self) -> str | None:
        with suppress(BadKey):
            return key_id_of(self._data_dir.signer.key().public_key())
        return None

    def _key_is_retired(self) -> bool:
        rotations = [each.action for each in self.later if isinstance(each.action, SigningKeyRotated)]
        return bool(rotations and rotations[-1].key_id != self._key_id())

    def _key_is_lost(self) -> bool:
        own = self._data_dir.settings.model_copy(update={"checkpoint_dir": self._own.path})
        return any(loss.part is Part.SIGNING_KEY for loss in find_losses(own, self._database))

    def _require_no_sign_of_life(self) -> None:
        spare, end = self._home.spare_checkpoint, Coverage.of(self._found, live=False).through or 0
        later = filter(None, (find_orphans(self._database, self._found, folder, spare) for folder in self._folders))
        signs = [f"{min(each.kept_lines)} was signed later" for each in later if (each.period.until or 0) > end]
        if self._found.is_whole_copy and any(not boot.end for boot in self._found.boots):
            signs.append("a server was running when it was taken")
        if signs:
            raise BadSettings(
                f"Nothing was changed. Something did run after this copy: {signs[0]}. Leave out --nothing-ran."
            )

    def _require_no_later_hold(self) -> None:
        """Whoever placed a hold on this copy may have restored it to keep the very name that was erased."""
        if not (erasures := [each.time for each in self.later if isinstance(each.action, TenantErased)]):
            return
        with self._database.read() as connection:
            holds = active_holds(connection).values()
        if late := [hold.name for hold in holds if not hold.is_carried and hold.placed > min(erasures)]:
            raise BadSettings(
                f"Nothing was changed. A tenant was erased at {iso(min(erasures))}, and accepting would erase it here "
                f"too, although the hold {late[0]!r} has been placed on this copy since. Keep a snapshot, and release "
                "the hold until the restore is accepted."
            )

    def _bring_checkpoints(self) -> None:
        """Gives a folder elsewhere those of a backup's checkpoints and public keys that it lacks."""
        target = self._data_dir.checkpoints
        for file in (*self._own.files(), *self._own.key_folder.glob("*.pem")):
            if not (copy := target.path / file.relative_to(self._own.path)).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, copy)

    def _bring_archive(self) -> tuple[str, ...]:
        """Does the same for the archive, and returns the names of the files that are in neither place."""
        with self._database.read() as connection:
            catalog, folder = self._home.archive.open(connection)
        own, missing = ArchiveFolder(str(self._home.archive.default), self._found.log), []
        present = folder.sizes() if catalog.files else {}
        for file in catalog.files:
            if file.name not in present and folder.read_unchecked(file) is None:
                if content := own.read_unchecked(file):
                    folder.put(file.name, content)
                else:
                    missing.append(file.name)
        return tuple(missing)
