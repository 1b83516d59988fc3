"""Bad verdicts trip the kill switch, each of them once."""

from sqlalchemy import Connection, exists, select

from tenure.engine.audit.log.control import Change, entries
from tenure.engine.audit.log.faults import read_faults
from tenure.engine.audit.log.switch import disable, require_known
from tenure.engine.audit.log.tables import notes, requests
from tenure.engine.audit.records.actions import CanaryBaselinesDropped, FaultRepaired, ModelEnabled, VerdictSeen
from tenure.engine.audit.replay.results import FINDINGS, UNCLEAN, verdicts

_NEW_ALARMS = (
    select(verdicts.c.request, requests.c.request_id, verdicts.c.verdict)
    .outerjoin(requests, requests.c.request == verdicts.c.request)
    .where(UNCLEAN, verdicts.c.verdict.in_(FINDINGS))
    .where(~exists().where(notes.c.request == verdicts.c.request, notes.c.kind == VerdictSeen.kind))
)


def new_alarms(connection: Connection) -> list[tuple[int, str, str]]:
    return sorted(map(tuple, connection.execute(_NEW_ALARMS)))


def trip_on_new_verdicts(change: Change) -> None:
    """Each bad verdict trips the switch once. The log marks it as seen, which survives a rebuild or a restart."""
    if alarms := _mark_seen(change):
        request_id, verdict = alarms[0][1:]
        more = f", and {len(alarms) - 1} more" if len(alarms) > 1 else ""
        disable(change, None, f"{request_id} was judged {verdict}{more}")


def enable(
    change: Change, model: str | None, reason: str = "", *, new_baseline: bool = False, repaired: bool = False
) -> list[str]:
    """Enables the model, and marks every verdict so far as seen, so that none of them trips the switch again.

    `repaired` is the operator's word that the cause of every fault so far is gone. Only later boots gain by it.
    Returns the responses whose faults would still put a new boot in doubt, if it had the same fingerprint and host.
    """
    require_known(change.connection, model)
    if new_baseline:
        change.record(CanaryBaselinesDropped())
    _mark_seen(change)
    change.record(ModelEnabled(model, reason.strip() or None))
    mended = {entry.detail.request_id for entry in entries(change.connection, FaultRepaired)}
    differed = sorted({fault.request_id for fault in read_faults(change.connection)} - mended)
    for request_id in differed if repaired else ():
        change.record(FaultRepaired(request_id))
    return [] if repaired else differed


def _mark_seen(change: Change) -> list[tuple[int, str, str]]:
    alarms = new_alarms(change.connection)
    for request, _, verdict in alarms:
        change.record(VerdictSeen(verdict), request)
    return alarms
