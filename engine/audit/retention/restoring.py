"""Accepts a copy as the log from now on (A10), and applies again the restrictions that outlived it (A11)."""

import dataclasses
import shutil
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

from sqlalchemy import Connection

from tenure.engine.audit.archive.folder import ArchiveFolder, LogFolder
from tenure.engine.audit.errors import BadStorage, cause_of
from tenure.engine.audit.evidence import restrictions
from tenure.engine.audit.evidence.checkpoints import CheckpointFolder
from tenure.engine.audit.evidence.coverage import Coverage
from tenure.engine.audit.evidence.home import Home
from tenure.engine.audit.evidence.locations import every_checkpoint_folder
from tenure.engine.audit.evidence.losses import LostPart, find_losses
from tenure.engine.audit.evidence.orphans import bring_back, find_orphans
from tenure.engine.audit.evidence.restores import record_restore
from tenure.engine.audit.evidence.restrictions import Restriction, UnreadableRestriction
from tenure.engine.audit.evidence.survey import survey
from tenure.engine.audit.evidence.testimony import logged_witnesses
from tenure.engine.audit.log import control
from tenure.engine.audit.log.place import record_place
from tenure.engine.audit.log.pseudonyms import known_name, logged_name
from tenure.engine.audit.log.switch import still_enabled
from tenure.engine.audit.records import actions
from tenure.engine.audit.retention.holds import active_holds, carry_hold
from tenure.engine.audit.retention.keeper import Keeper, keeping
from tenure.engine.audit.retention.renaming import follow_rewriting
from tenure.engine.audit.times.clock import iso

_NOT_CARRIED = actions.SegmentRewritten, UnreadableRestriction


class Carrier(Protocol):
    """Applies restrictions to the tenants and their keys, which the log does not manage."""

    def carry(self, change: control.Change, restriction: Restriction) -> None: ...

    def carry_erasure(self, keeper: Keeper, erasure: Restriction) -> list[str]: ...

    def live(self, connection: Connection) -> dict[str, Any]: ...


class _DryRun(Exception):
    """Undoes a transaction that was only tried."""


class Restoring:
    """Looking changes nothing. It reads the places that the original used too, as far as they are in reach."""

    def __init__(self, home: Home, carrier: Carrier) -> None:
        self._home = home
        self._database = database = home.database
        self._carrier = carrier
        # A backup's own checkpoints agree with it, whichever folder it is to use from now on.
        self._own = home.own_checkpoints if home.own_checkpoints.label() else home.checkpoints
        self._look()
        self.why = home.why_not_the_original(self._found)
        self.warnings: list[str] = []

        places = sorted(every_checkpoint_folder(database) | {home.checkpoints.path})
        self._folders = list(map(CheckpointFolder, places))
        self.shelves = [*map(home.shelf, self._folders), *self._archives()]
        later = restrictions.unknown_to(database, *self.shelves)
        with database.read() as connection:
            self.later = _with_own_pseudonyms(connection, later)

    def preview(self) -> dict[str, Any]:
        """What would be applied again, and what would be live afterwards."""
        with suppress(_DryRun), control.change(self._database, "nobody") as change:
            applied = _described(change.connection, self.later)
            self._carry(change)
            live = self._carrier.live(change.connection)
            live |= {"models": still_enabled(change.connection), "holds": list(active_holds(change.connection))}
            raise _DryRun
        live["signing_key"] = (
            None if self._key_is_lost() or self._key_is_retired() else self._home.keys.signing_key_id()
        )
        witnesses = [each.name for each in logged_witnesses(self._found)]
        return {"applied_again": applied, "live": live, "witnesses": witnesses}

    def accept(self, actor: str, reason: str, *, nothing_ran: bool) -> None:
        """The folder stops being a copy last, so a run that is killed is finished by the next."""
        home = self._home
        self._require_no_later_hold()
        if nothing_ran:
            self._require_no_sign_of_life()
        self._bring_checkpoints()
        bring_back(self._database, self._found, home.checkpoints)
        self._look()
        missing_files = self._bring_archive()
        home.create_first_keys()
        accepted = actions.BackupRestored(
            through=self.through,
            nothing_ran=nothing_ran,
            reason=reason,
            data_dir=str(home.path),
            checkpoint_dir=str(home.checkpoints.path) if home.checkpoints.path != home.own_checkpoints.path else None,
            missing_files=missing_files,
            restrictions=tuple(each.id for each in self.later if isinstance(each.action, _NOT_CARRIED)),
        )
        key_is_lost, key_is_retired = self._key_is_lost(), self._key_is_retired()
        with control.change(self._database, actor) as change:
            self._carry(change)
            if key_is_lost:
                change.record(actions.LossAccepted(LostPart.SIGNING_KEY.value, reason))
            if key_is_lost or key_is_retired:
                home.keys.rotate_signing_key(change)
            home.keys.signer.publish(home.keys.signer.key())
            record_restore(change, home.keys.signer, accepted)
        self._carry_erasures(actor)

        if orphans := home.orphans(survey(self._database, home.checkpoints)):
            orphans.set_aside()
        with self._database.write() as connection:
            record_place(connection, self._database)
        for folder in (home.own_checkpoints, home.checkpoints):
            folder.label_file.unlink(missing_ok=True)
        home.renew_mark()
        home.keep_restrictions()

    def _look(self) -> None:
        """Works out how far the copy's evidence reaches."""
        self._found = survey(self._database, self._own)
        coverage = Coverage.of(self._found, live=False)
        self.through = coverage.through
        if (orphans := self._home.orphans(self._found)) and not coverage.admits_loss_of(orphans.period):
            self.through = min(self.through or 0, (orphans.period.since or 1) - 1) or None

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
            if isinstance(hold := restriction.again, actions.HoldPlaced):
                carry_hold(change, hold)
            elif not isinstance(restriction.action, (actions.TenantErased, *_NOT_CARRIED)):
                self._carrier.carry(change, restriction)

    def _carry_erasures(self, actor: str) -> None:
        if not any(isinstance(each.action, actions.TenantErased | actions.SegmentRewritten) for each in self.later):
            return
        with keeping(self._home, actor) as keeper:
            for rewriting in (each.action for each in self.later if isinstance(each.action, actions.SegmentRewritten)):
                follow_rewriting(keeper, rewriting, self._home.checkpoints.public_keys())
            for each in (each for each in self.later if isinstance(each.action, actions.TenantErased)):
                self.warnings += self._carrier.carry_erasure(keeper, each)

    def _key_is_retired(self) -> bool:
        rotations = [each.action for each in self.later if isinstance(each.action, actions.SigningKeyRotated)]
        return bool(rotations and rotations[-1].key_id != self._home.keys.signing_key_id())

    def _key_is_lost(self) -> bool:
        own = dataclasses.replace(self._home, checkpoints=CheckpointFolder(self._own.path))
        return any(loss.part is LostPart.SIGNING_KEY for loss in find_losses(own))

    def _require_no_sign_of_life(self) -> None:
        spare, end = self._home.spare_checkpoint, Coverage.of(self._found, live=False).through or 0
        later = filter(None, (find_orphans(self._database, self._found, folder, spare) for folder in self._folders))
        signs = [f"{min(each.kept_lines)} was signed later" for each in later if (each.period.until or 0) > end]
        if self._found.is_whole_copy and any(not boot.end for boot in self._found.boots):
            signs.append("a server was running when it was taken")
        if signs:
            raise BadStorage(
                f"Nothing was changed. Something did run after this copy: {signs[0]}. Leave out --nothing-ran."
            )

    def _require_no_later_hold(self) -> None:
        """Whoever placed a hold on this copy may have restored it to keep the very name that was erased."""
        if not (erasures := [each.time for each in self.later if isinstance(each.action, actions.TenantErased)]):
            return
        with self._database.read() as connection:
            holds = active_holds(connection).values()
        if late := [hold.name for hold in holds if not hold.is_carried and hold.placed > min(erasures)]:
            raise BadStorage(
                f"Nothing was changed. A tenant was erased at {iso(min(erasures))}, and accepting would erase it here "
                f"too, although the hold {late[0]!r} has been placed on this copy since. Keep a snapshot, and release "
                "the hold until the restore is accepted."
            )

    def _bring_checkpoints(self) -> None:
        """Gives a folder elsewhere those of a backup's checkpoints and public keys that it lacks."""
        target = self._home.checkpoints
        for file in (*self._own.files(), *self._own.key_files()):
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


def _with_own_pseudonyms(connection: Connection, later: Sequence[Restriction]) -> list[Restriction]:
    """Gives each tenant from format 1 the pseudonym that it has in this copy of the log."""
    created = {entry.seq: entry.detail.tenant for entry in control.entries(connection, actions.TenantCreated)}
    own = {
        each.tenant: logged_name(connection, created[each.tenant_created_by])
        for each in later
        if each.tenant_created_by in created
    }
    return [each.of_tenant(own[each.tenant]) if each.tenant in own else each for each in later]


def _described(connection: Connection, later: Sequence[Restriction]) -> list[dict[str, Any]]:
    listed = []
    for each in later:
        if effect := each.action.effect:
            words = each.action.fields() | {"tenant": known_name(connection, each.tenant or "")}
            words["model"] = f"The model {words['model']!r}" if words.get("model") else "Every model"
            listed.append({"action": each.action.kind, "time": iso(each.time), "effect": effect.format_map(words)})
    return listed
