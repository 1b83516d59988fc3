"""The acts by which an operator accepts a copy as the log (A10), and then gives it a new log key for witnesses."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection

from tenure.engine.audit.evidence.secret_keys import Signer
from tenure.engine.audit.log import control
from tenure.engine.audit.log.store import log_id, read_head
from tenure.engine.audit.records.actions import BackupRestored, LogKeyStarted
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.signing import check_signature
from tenure.engine.audit.times.clock import iso
from tenure.verify.errors import BadSignature
from tenure.verify.signatures import PublicKeys


class Restore(msgspec.Struct, frozen=True):
    seq: int
    time: int
    actor: str | None
    accepted: BackupRestored

    def shown(self) -> dict[str, Any]:
        through = self.accepted.through
        return {
            "accepted_at": iso(self.time),
            "copy_ends_at": None if through is None else iso(through),
            "nothing_ran": self.accepted.nothing_ran,
            "reason": self.accepted.reason,
        }


def record_restore(change: control.Change, signer: Signer, accepted: BackupRestored) -> None:
    connection = change.connection
    chains = CONTROL_CHAIN, *(boot.chain for boot in control.registrations(connection) if not boot.end)
    heads = tuple((chain, read_head(connection, chain).seq) for chain in chains)
    change.record_signed(signer.key(), replace(accepted, heads=heads))


def read_restores(connection: Connection, keys: PublicKeys) -> list[Restore]:
    """Anyone may say that a time is missing. Whatever would excuse something counts only under a trusted signature."""
    restores = []
    for entry in control.entries(connection, BackupRestored):
        try:
            accepted = check_signature(entry.text, keys, BackupRestored)
            if accepted.log != log_id(connection) or (CONTROL_CHAIN, entry.seq - 1) not in accepted.heads:
                raise BadSignature("it was signed for another place")
        except BadSignature:
            accepted = BackupRestored(entry.detail.through)
        restores.append(Restore(entry.seq, entry.time, entry.actor, accepted))
    return restores


def read_new_log_keys(connection: Connection, keys: PublicKeys) -> list[control.Entry[LogKeyStarted]]:
    """A new key ends the gap that a fork has made, so it too counts only under a trusted signature."""
    acts = []
    for entry in control.entries(connection, LogKeyStarted):
        with suppress(BadSignature):
            if check_signature(entry.text, keys, LogKeyStarted).log == log_id(connection):
                acts.append(entry)
    return acts
