"""The records which say that output was wrong although the log shows nothing wrong, and the boots in doubt.

Each is the result of computing something twice. It means that a kernel may have read other memory than the log says,
or that memory has changed, and the log cannot tell whose data was involved, or since when. So the doubt reaches every
boot that had the same fingerprint on the same host. The view `doubted_boots` holds that rule, for all its readers.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from sqlalchemy import Connection, column, literal, select, table

from tenure.engine.audit.log.control import CHAIN_OPENED, Change, entries
from tenure.engine.audit.log.tables import notes
from tenure.engine.audit.records.chain import CONTROL_CHAIN

RECHECK_MATCHED, RECHECK_DIFFERED = "recheck_matched", "recheck_differed"
CANARY_MISMATCHED = "canary_mismatched"
# The three above are in a server's chain, and these three are in the control chain.
REPRODUCTION_DIFFERED = "reproduction_differed"
FAULT_RECALLED = "fault_recalled"
_FAULT_REPAIRED = "fault_repaired"

FAULTS = {
    RECHECK_DIFFERED: "differed when it was rechecked",
    CANARY_MISMATCHED: "was a canary, and differed from its first answer",
    REPRODUCTION_DIFFERED: "differed when it was reproduced",
    FAULT_RECALLED: "was recalled from before a restore, where it had differed when it was computed again",
}

# For each response that differed, the fingerprints and hosts that may have caused it, and the boots that had those.
suspects = table("audit_suspects", *map(column, ("request_id", "fingerprint", "machine", "kernel")))
doubted_boots = table("doubted_boots", column("boot"), column("request_id"))


class Fault(NamedTuple):
    time: int
    kind: str
    request_id: str
    boots: tuple[int, ...]  # those that it puts in doubt


def read_faults(connection: Connection) -> list[Fault]:
    noted = sorted(_noted(connection))
    doubted = connection.execute(select(doubted_boots).order_by(doubted_boots.c.boot)).all() if noted else []
    return [
        Fault(time, kind, request_id, tuple(row.boot for row in doubted if row.request_id == request_id))
        for time, kind, request_id in noted
    ]


def unrepaired(connection: Connection) -> list[str]:
    """The responses whose faults would put a new boot in doubt too, if it had the same fingerprint and host."""
    repaired = {entry.detail.get("request_id") for entry in entries(connection, _FAULT_REPAIRED)}
    return sorted({request_id for _, _, request_id in _noted(connection)} - repaired)


def declare_repaired(change: Change) -> None:
    """Records the operator's word that the cause of every fault so far is gone. Only later boots gain by it."""
    for request_id in unrepaired(change.connection):
        change.record(_FAULT_REPAIRED, request_id=request_id)


def _noted(connection: Connection) -> Iterator[tuple[int, str, str]]:
    boots = select(notes.c.seq).where(notes.c.chain == CONTROL_CHAIN, notes.c.kind == CHAIN_OPENED)
    chains = boots.union_all(select(literal(CONTROL_CHAIN)))  # naming them lets the database use its index
    found = select(notes.c.time, notes.c.kind, notes.c.detail).where(
        notes.c.chain.in_(chains), notes.c.kind.in_(FAULTS)
    )
    for time, kind, text in connection.execute(found).all():
        with suppress(LookupError, TypeError, ValueError):  # skip an altered record: its link will fail verification
            yield int(time), kind, str(json.loads(text)["request_id"])
