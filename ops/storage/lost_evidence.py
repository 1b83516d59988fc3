"""Detects a lost key, database or checkpoints before a server silently replaces them, and records accepted losses."""

from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from tenure.engine.audit import control
from tenure.engine.audit.custody import survey
from tenure.engine.audit.errors import BadKey
from tenure.engine.audit.evidence.caveats import COSTS
from tenure.engine.audit.evidence.survey import Survey
from tenure.engine.audit.records.actions import LossAccepted, SigningKeyRotated
from tenure.engine.audit.records.signing import key_id_of
from tenure.engine.audit.writing import Database, fence_dead_chains
from tenure.ops.settings import BadSettings, Settings
from tenure.ops.storage.data_dir import DataDir, EvidenceLost
from tenure.ops.storage.instance import gateway_instance

_RESTORE_KEY = "Restore it from a backup, or copy it from another server of this log."


class Part(StrEnum):
    DIGEST_KEY = "digest.key"
    SIGNING_KEY = "signing.key"
    CHECKPOINTS = "checkpoints"
    DATABASE = "database"


class Loss(NamedTuple):
    part: Part
    problem: str  # what is wrong, and how to restore it
    detail: dict[str, Any]  # fields for the log record that is written if the operator accepts the loss


def prepare_to_serve(settings: Settings, database: Database) -> DataDir:
    """Raises if this is a copy, or if evidence is missing. Otherwise creates the keys of a new log."""
    data_dir = DataDir(settings).located(database)
    data_dir.home(database).require_original()
    require_nothing_lost(data_dir.settings, database)
    database.watch()
    data_dir.create_digest_key()
    if not data_dir.signer.private_file.exists():
        data_dir.signer.rotate(replace=False)
    data_dir.signer.publish(data_dir.signer.key())
    return data_dir


def require_nothing_lost(settings: Settings, database: Database, *parts: Part) -> None:
    """Raises EvidenceLost if any of `parts` is lost. With no `parts`, checks all of them."""
    if losses := [loss for loss in find_losses(settings, database) if loss.part in (parts or Part)]:
        raise EvidenceLost([loss.problem for loss in losses], [loss.part for loss in losses])


def find_losses(settings: Settings, database: Database) -> list[Loss]:
    data_dir = DataDir(settings)
    lacks_keys = data_dir.checkpoints.files() and not any(data_dir.checkpoints.key_folder.glob("*.pem"))
    if lacks_keys and not data_dir.home(database).why_a_copy():
        with suppress(BadKey):  # a lost public key can be derived again from the private key
            data_dir.signer.publish(data_dir.signer.key())
    found = survey(database, data_dir.checkpoints)
    if not any(boot.serves for boot in found.boots):  # no server has used this log, so it has no keys to lose
        problem = data_dir.database_is_lost(database)
        return [
            Loss(Part.DATABASE, problem, {"log": log, "since": data_dir.checkpoints.began(log)})
            for log in sorted(found.other_logs)
        ]
    retired = _retired_keys(database, found)
    losses = _lost_digest_key(data_dir, found), _lost_signing_key(data_dir, retired), _lost_checkpoints(settings, found)
    return [loss for loss in losses if loss]


def accept_losses(settings: Settings, database: Database, parts: list[Part], actor: str, reason: str) -> list[str]:
    """Records and replaces each lost part, and returns what each loss costs. The caller must hold the server's lock."""
    data_dir, losses = DataDir(settings), [loss for loss in find_losses(settings, database) if loss.part in parts]
    home = data_dir.home(database)
    if Part.DATABASE in parts and (orphans := home.orphans(survey(database, data_dir.checkpoints))):
        losses.append(Loss(Part.DATABASE, "", {"since": orphans.period.since}))
    if present := sorted(set(parts) - {loss.part for loss in losses}):
        raise BadSettings(f"Nothing was changed, because {data_dir.path} has not lost its {present[0]}.")
    for part, _, detail in losses:
        with home.change(actor) as change:
            if part is Part.DIGEST_KEY:
                # Instance names derive from the lost key, so no later server would close these chains as its own.
                for instance in {str(boot.detail.digests) for boot in control.registrations(change.connection)}:
                    fence_dead_chains(change, instance, and_workers=True)
                data_dir.create_digest_key(unless_usable=True)
                detail = {"digests": data_dir.digests().instance()}
            change.record(LossAccepted(part.value, reason, **detail))
            if part is Part.SIGNING_KEY:
                rotate_signing_key(change, data_dir)
    if Part.DATABASE in parts and orphans:
        orphans.set_aside()
    return [COSTS[part] for part in dict.fromkeys(parts)]


def rotate_signing_key(change: control.Change, data_dir: DataDir) -> str:
    data_dir.create()
    retired = None
    with suppress(BadKey):
        retired = key_id_of(data_dir.signer.key().public_key())
    key_id = data_dir.signer.rotate()
    change.record(SigningKeyRotated(key_id=key_id, retired=retired))
    return key_id


def _retired_keys(database: Database, found: Survey) -> set[str | None]:
    """Earlier formats did not log which key a rotation retired, but the checkpoints before it were signed with that."""
    with database.read() as connection:
        rotations = control.entries(connection, SigningKeyRotated)
    if not rotations:
        return set()
    earlier = {checkpoint.key_id for checkpoint in found.checkpoints if checkpoint.control_seq < rotations[-1].seq}
    named = {key for rotation in rotations for key in (rotation.detail.key_id, rotation.detail.retired)}
    return (named | earlier) - {rotations[-1].detail.key_id}


def _lost_digest_key(data_dir: DataDir, found: Survey) -> Loss | None:
    known = {entry.detail.digests for entry in found.losses} | {b.detail.digests for b in found.boots}
    state = "is missing or damaged"
    with suppress(BadSettings):
        if data_dir.digests().instance() in known:
            return None
        state = "is not the key that this log was written with"
    return Loss(Part.DIGEST_KEY, f"{data_dir.digest_key} {state}. {_RESTORE_KEY}", {})


def _lost_signing_key(data_dir: DataDir, retired: set[str | None]) -> Loss | None:
    state = "is missing or damaged"
    with suppress(BadKey):
        key_id, published = key_id_of(data_dir.signer.key().public_key()), data_dir.checkpoints.key_folder.glob("*.pem")
        if key_id in retired:
            problem = f"{data_dir.signer.private_file} is the key {key_id}, which was retired."
            return Loss(Part.SIGNING_KEY, f"{problem} Restore the newest key, or run `tenure audit rotate-key`.", {})
        if key_id in ({file.stem for file in published} or {key_id}):
            return None
        state = f"is not among the keys in {data_dir.checkpoints.key_folder}, which this log was signed with"
    return Loss(Part.SIGNING_KEY, f"{data_dir.signer.private_file} {state}. {_RESTORE_KEY}", {})


def _lost_checkpoints(settings: Settings, found: Survey) -> Loss | None:
    """Checks only this server's earlier starts, because other gateways may keep checkpoints on their own hosts."""
    data_dir, own = DataDir(settings), None
    with suppress(BadSettings):
        own = gateway_instance(settings, data_dir.digests())
    lost = [
        boot.chain
        for boot in found.boots_without_checkpoints
        if boot.detail.instance in (own, None if settings.shares_cluster else boot.detail.digests)
    ]
    problem = (
        f"{data_dir.checkpoints.path} lacks the signed checkpoints of boot {', '.join(map(str, lost))}, or the public "
        "keys that verify them. Restore the folder from a backup, or give the right --checkpoint-dir."
    )
    return Loss(Part.CHECKPOINTS, problem, {"boots": lost}) if lost else None
