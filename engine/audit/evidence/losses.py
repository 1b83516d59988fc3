"""Detects a lost key, database or checkpoints before a server silently replaces them."""

from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from tenure.engine.audit.errors import BadKey, EvidenceLost
from tenure.engine.audit.evidence.checkpoints import CheckpointFolder
from tenure.engine.audit.evidence.home import Home
from tenure.engine.audit.evidence.survey import Survey, survey
from tenure.engine.audit.log import control
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.records.actions import SigningKeyRotated

_RESTORE_KEY = "Restore it from a backup, or copy it from another server of this log."


class LostPart(StrEnum):
    DIGEST_KEY = "digest.key"
    SIGNING_KEY = "signing.key"
    CHECKPOINTS = "checkpoints"
    DATABASE = "database"


class Loss(NamedTuple):
    part: LostPart
    problem: str  # what is wrong, and how to restore it
    detail: dict[str, Any]  # fields for the log record that is written if the operator accepts the loss


def prepare_to_serve(home: Home) -> None:
    """Raises if this is a copy, or if evidence is missing. Otherwise creates the keys of a new log."""
    home.require_original()
    require_nothing_lost(home)
    home.database.watch()
    home.keys.create_missing()


def require_nothing_lost(home: Home, *parts: LostPart) -> None:
    """Raises EvidenceLost if any of `parts` is lost. With no `parts`, checks all of them."""
    if losses := [loss for loss in find_losses(home) if loss.part in (parts or LostPart)]:
        raise EvidenceLost([loss.problem for loss in losses], [loss.part for loss in losses])


def find_losses(home: Home) -> list[Loss]:
    lacks_keys = home.checkpoints.files() and not any(home.checkpoints.key_folder.glob("*.pem"))
    if lacks_keys and not home.why_a_copy():
        with suppress(BadKey):  # a lost public key can be derived again from the private key
            home.keys.signer.publish(home.keys.signer.key())
    found = survey(home.database, home.checkpoints)
    if not found.servers:  # no server has used this log, so it has no keys to lose
        problem = database_is_lost(home.checkpoints, home.database)
        return [
            Loss(LostPart.DATABASE, problem, {"log": log, "since": home.checkpoints.began(log)})
            for log in sorted(found.other_logs)
        ]
    retired = _retired_keys(home.database, found)
    losses = _lost_digest_key(home, found), _lost_signing_key(home, retired), _lost_checkpoints(home, found)
    return [loss for loss in losses if loss]


def database_is_lost(checkpoints: CheckpointFolder, database: object) -> str:
    return (
        f"{checkpoints.path} holds the checkpoints of a log that is not in {database}. Restore the database "
        "from a backup, or give the right --database-url. A new log needs a --data-dir of its own."
    )


def _retired_keys(database: Database, found: Survey) -> set[str | None]:
    """Earlier formats did not log which key a rotation retired, but the checkpoints before it were signed with that."""
    with database.read() as connection:
        rotations = control.entries(connection, SigningKeyRotated)
    if not rotations:
        return set()
    earlier = {checkpoint.key_id for checkpoint in found.checkpoints if checkpoint.control_seq < rotations[-1].seq}
    named = {key for rotation in rotations for key in (rotation.detail.key_id, rotation.detail.retired)}
    return (named | earlier) - {rotations[-1].detail.key_id}


def _lost_digest_key(home: Home, found: Survey) -> Loss | None:
    known = {entry.detail.digests for entry in found.losses} | {b.detail.digests for b in found.boots}
    state = "is missing or damaged"
    with suppress(BadKey):
        if home.keys.digests().instance() in known:
            return None
        state = "is not the key that this log was written with"
    return Loss(LostPart.DIGEST_KEY, f"{home.keys.digest_key} {state}. {_RESTORE_KEY}", {})


def _lost_signing_key(home: Home, retired: set[str | None]) -> Loss | None:
    key_id, folder = home.keys.signing_key_id(), home.checkpoints.key_folder
    if key_id is None:
        problem = f"is missing or damaged. {_RESTORE_KEY}"
    elif key_id in retired:
        problem = f"is the key {key_id}, which was retired. Restore the newest key, or run `tenure audit rotate-key`."
    elif (published := {file.stem for file in folder.glob("*.pem")}) and key_id not in published:
        problem = f"is not among the keys in {folder}, which this log was signed with. {_RESTORE_KEY}"
    else:
        return None
    return Loss(LostPart.SIGNING_KEY, f"{home.keys.signer.private_file} {problem}", {})


def _lost_checkpoints(home: Home, found: Survey) -> Loss | None:
    """Checks only this server's earlier starts, because other gateways may keep checkpoints on their own hosts."""
    own = None
    with suppress(BadKey):
        own = home.instance()
    lost = [
        boot.chain
        for boot in found.boots_without_checkpoints
        if boot.detail.instance in (own, None if home.gateway else boot.detail.digests)
    ]
    problem = (
        f"{home.checkpoints.path} lacks the signed checkpoints of boot {', '.join(map(str, lost))}, or the public "
        "keys that verify them. Restore the folder from a backup, or give the right --checkpoint-dir."
    )
    return Loss(LostPart.CHECKPOINTS, problem, {"boots": lost}) if lost else None
