"""Warnings about the evidence that go with an answer, in addition to the period it covers and its problems."""

from collections.abc import Iterator

from sqlalchemy import Connection

from tenure.engine.audit.evidence.checkpoints import CheckpointFolder
from tenure.engine.audit.evidence.coverage import faults_in, life
from tenure.engine.audit.evidence.survey import Survey
from tenure.engine.audit.log.store import read_head
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.times.clock import iso
from tenure.engine.audit.times.period import Period

COSTS = {
    "digest.key": (
        "`find --user` cannot find the requests from before then, and their receipts bind no bodies. "
        "Any adapters were lost with it, and so was the log key, so witnesses and tenants need the new one."
    ),
    "signing.key": "Whoever has the lost key can sign checkpoints and receipts, so pin the keys with --public-key.",
    "checkpoints": "Nobody can be cleared for the time that they vouched for, unless they are put back.",
    "database": "The requests that were lost with it are in no count, and nobody can be cleared for their time.",
}


def caveats(found: Survey, folder: CheckpointFolder, period: Period, *, live: bool) -> Iterator[str]:
    if not found.checkpoints:
        yield (
            f"No signed checkpoint that agrees with this log was found in {folder.path}, so a chain that was "
            "recomputed, or cut together with its close, would not be noticed."
        )
    for boot in found.boots:
        if not life(found, boot.chain).within(period):
            continue
        if not boot.end and not live and found.is_whole_copy:
            yield f"Boot {boot.chain} was never closed in this copy, which was made while it ran."
        elif not boot.end and not live:
            yield (
                f"Boot {boot.chain} was never closed. If its server crashed, start it again, which closes the boot. "
                "If this is a plain copy of a live tenure.db, it lacks what was in tenure.db-wal. "
                "If the log may have been cut or rolled back, take a snapshot before anything is started on it."
            )
        elif boot.fenced and boot.serves and (last := found.chains[boot.chain].checkpoint):
            yield (
                f"Boot {boot.chain} crashed after its checkpoint of {iso(last.time)}, and its successor vouches "
                "for the rest. A data directory that was put back from a disk image would look the same."
            )
    for fault in faults_in(found, period):
        yield (
            f"At {iso(fault.time)}, {fault.request_id} {fault.account}. That puts in doubt each boot that may "
            f"have had its fingerprint on a host that computed it: {', '.join(map(str, fault.boots))}."
        )
    for step in found.clock_steps:
        yield (
            f"At {iso(step.time)}, the clock of boot {step.detail.chain} had just jumped by "
            f"{step.detail.milliseconds / 1000:+.0f} s. Its times may be wrong by as much, so widen the period "
            "to match."
        )
    for restore in found.restores:
        if restore.accepted.nothing_ran:
            why = f": {restore.accepted.reason!r}" if restore.accepted.reason else ""
            yield (
                f"At {iso(restore.time)}, {restore.actor} signed that the log was only moved, and that nothing ran "
                f"elsewhere{why}. The time since it had last been signed is cleared on that word alone."
            )
    for loss in found.losses:
        what = loss.detail.what
        yield f"At {iso(loss.time)}, an operator accepted the loss of the {what}. {COSTS[what]}"


def unsigned_records(connection: Connection, found: Survey) -> Iterator[str]:
    """Lists records that no checkpoint covers. A closed chain is skipped: the control chain holds its last hash."""
    for chain, standing in sorted(found.chains.items()) if found.checkpoints else ():
        if chain == CONTROL_CHAIN or not (standing.registration and standing.registration.end):
            last = read_head(connection, chain).seq
            if isinstance(last, int) and last > standing.signed_through:
                first = standing.signed_through + 1
                yield f"Records {first} to {last} of chain {chain} are newer than its last checkpoint."
