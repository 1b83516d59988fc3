"""The records which say that output was wrong although the log shows nothing wrong, and the boots in doubt.

Each is the result of computing something twice. It means that a kernel may have read other memory than the log says,
or that memory has changed, and the log cannot tell whose data was involved, since when, or which result was the wrong
one. So the doubt reaches every boot that had the same fingerprint on a host that gave either result, whatever its
build or instruction set. The view `doubted_boots` holds that rule, for all its readers.
"""

from typing import NamedTuple

from sqlalchemy import Connection, column, select, table

from tenure.engine.audit.log.control import entries
from tenure.engine.audit.records.actions import FaultRecalled, ReproductionDiffered
from tenure.engine.audit.records.notes import CanaryMismatched, RecheckDiffered

Difference = RecheckDiffered | CanaryMismatched | ReproductionDiffered | FaultRecalled
FAULTS: dict[type[Difference], str] = {
    RecheckDiffered: "differed when it was rechecked",
    CanaryMismatched: "was a canary, and differed from its first answer",
    ReproductionDiffered: "differed when it was reproduced",
    FaultRecalled: "was recalled from before a restore, where it had differed when it was computed again",
}
FAULT_KINDS = [each.kind for each in FAULTS]

# For each response that differed, the fingerprints and hosts that may have caused it, and the boots that had those.
suspects = table(
    "audit_suspects", *map(column, ("request_id", "fingerprint", "machine", "kernel", "fingerprint_format"))
)
doubted_boots = table("doubted_boots", column("boot"), column("request_id"))
# The responses that differed, with those whose verdict says why.
differences = table("audit_differences", column("request_id"))


class Fault(NamedTuple):
    time: int
    account: str  # what happened to the response, in words
    request_id: str
    boots: tuple[int, ...]  # those that it puts in doubt


def read_faults(connection: Connection) -> list[Fault]:
    found = entries(connection, *FAULTS, in_any_chain=True)
    noted = sorted((entry.time, FAULTS[type(entry.detail)], entry.detail.request_id) for entry in found)
    doubted = connection.execute(select(doubted_boots).order_by(doubted_boots.c.boot)).all() if noted else []
    return [
        Fault(time, account, request_id, tuple(row.boot for row in doubted if row.request_id == request_id))
        for time, account, request_id in noted
    ]
