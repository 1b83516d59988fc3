"""The act by which an operator accepts a copy as the log from then on (A10). Its record is `backup_restored`."""

import json
from typing import Any

import msgspec
from sqlalchemy import Connection

from tenure.engine.audit.errors import BadSignature
from tenure.engine.audit.evidence.signer import Signer
from tenure.engine.audit.log import control
from tenure.engine.audit.log.store import log_id, read_head
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.signing import PublicKeys, check_signature
from tenure.engine.audit.times.clock import iso

_KIND = f"tenure.{control.BACKUP_RESTORED}"


class Acceptance(msgspec.Struct, frozen=True):
    """This is a stored format. Format 2's servers wrote the record unasked and unsigned, with only `through`."""

    through: int | None = None  # the last moment that the copy's evidence reaches
    nothing_ran: bool = False  # the operator's word that the log was only moved
    reason: str = ""
    heads: tuple[tuple[int, int], ...] = ()  # the last record of the control chain, and of each open chain
    data_dir: str | None = None
    checkpoint_dir: str | None = None  # where the checkpoints are from now on, unless in the data directory
    missing_files: tuple[str, ...] = ()  # those of the archive that the original had removed since the copy
    restrictions: tuple[str, ...] = ()  # the ids of those that were dealt with, but are not in force here
    version: int = 1


class Restore(msgspec.Struct, frozen=True):
    seq: int
    time: int
    actor: str | None
    accepted: Acceptance

    def shown(self) -> dict[str, Any]:
        through = self.accepted.through
        return {
            "accepted_at": iso(self.time),
            "copy_ends_at": None if through is None else iso(through),
            "nothing_ran": self.accepted.nothing_ran,
            "reason": self.accepted.reason,
        }


def record_restore(change: control.Change, signer: Signer, accepted: Acceptance) -> None:
    connection = change.connection
    chains = CONTROL_CHAIN, *(boot.chain for boot in control.registrations(connection) if not boot.end)
    accepted = msgspec.structs.replace(accepted, heads=tuple((c, read_head(connection, c).seq) for c in chains))
    statement = {"log": log_id(connection), **msgspec.structs.asdict(accepted)}
    change.record(control.BACKUP_RESTORED, **signer.sign(_KIND, statement))


def read_restores(connection: Connection, keys: PublicKeys) -> list[Restore]:
    """Anyone may say that a time is missing. Whatever would excuse something counts only under a trusted signature."""
    restores = []
    for entry in control.entries(connection, control.BACKUP_RESTORED):
        try:
            act = check_signature(_KIND, json.dumps(entry.detail).encode(), keys)
            accepted = msgspec.convert(act, Acceptance)
            if act["log"] != log_id(connection) or (CONTROL_CHAIN, entry.seq - 1) not in accepted.heads:
                raise BadSignature("it was signed for another place")
        except BadSignature:
            accepted = Acceptance(through if isinstance(through := entry.detail.get("through"), int) else None)
        restores.append(Restore(entry.seq, entry.time, entry.actor, accepted))
    return restores
