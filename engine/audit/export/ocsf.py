"""The export's events in the Open Cybersecurity Schema Framework. `unmapped` holds the plain event, with its cursor."""

from enum import IntEnum
from typing import Any

from tenure import __version__
from tenure.engine.audit.export.feed import RESPONSE, Event
from tenure.engine.audit.log.faults import FAULTS
from tenure.engine.audit.records import actions
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.notes import CanaryUnanswered, GuardTrip
from tenure.engine.audit.times.clock import from_iso

VERSION = "1.3.0"

_PRODUCT = {"name": "Tenure", "vendor_name": "Tenure", "version": __version__}
_DETECTION_FINDING, _ENTITY_MANAGEMENT, _APPLICATION_LIFECYCLE, _API_ACTIVITY = 2004, 3004, 6002, 6003
_CREATE, _READ, _UPDATE, _DELETE = 1, 2, 3, 4  # the activities that the last three of those classes have in common
_START, _STOP, _OTHER = 3, 4, 99
_SUCCESS, _FAILURE = 1, 2


class _Severity(IntEnum):
    INFORMATIONAL = 1
    LOW = 2
    MEDIUM = 3
    HIGH = 4
    CRITICAL = 5


_BAD_VERDICTS = {
    "exposed": (_Severity.CRITICAL, "A response was computed from another tenant's data"),
    "crossed": (_Severity.HIGH, "A response was computed from another request of its own tenant"),
    "blank": (_Severity.MEDIUM, "A response was computed without a part of its prompt"),
}
_ALARMS = {
    GuardTrip.kind: (_Severity.HIGH, "An isolation guard stopped a request"),
    **{fault.kind: (_Severity.CRITICAL, f"A response {what}") for fault, what in FAULTS.items()},
    actions.VerdictSeen.kind: (_Severity.HIGH, "A bad verdict reached the kill switch"),
    actions.LossAccepted.kind: (_Severity.HIGH, "The loss of evidence was accepted"),
    actions.BackupRestored.kind: (_Severity.MEDIUM, "The audit log was restored from a backup, or cut back"),
    actions.ClockStepped.kind: (_Severity.LOW, "A server's clock jumped"),
    CanaryUnanswered.kind: (_Severity.LOW, "A canary got no answer"),
}
_ACTIVITIES = {"created": _CREATE, "added": _CREATE, "placed": _CREATE, "query": _READ, "taken": _READ}
_ACTIVITIES |= {"revoked": _DELETE, "erased": _DELETE, "expired": _DELETE, "released": _DELETE, "removed": _DELETE}
_SUBJECTS = "tenant", "admin", "name", "model", "segment", "request_id", "key_id"


def as_ocsf(event: Event) -> dict[str, Any]:
    fields = _classified(event)
    metadata = {"version": VERSION, "product": _PRODUCT, "uid": event["id"], "event_code": event["kind"]}
    if fields["class_uid"] == _ENTITY_MANAGEMENT:
        metadata["profiles"] = ["host"]  # this class has an actor only through that profile
    if event.get("tenant"):
        metadata["tenant_uid"] = event["tenant"]
    return {
        "time": from_iso(event["time"]),
        "category_uid": fields["class_uid"] // 1000,
        "type_uid": fields["class_uid"] * 100 + fields["activity_id"],
        "severity_id": _Severity.INFORMATIONAL,
        **fields,
        "metadata": metadata,
        "unmapped": event,
    }


def _classified(event: Event) -> dict[str, Any]:
    kind = event["kind"]
    if alarm := _BAD_VERDICTS.get(event["verdict"]) if kind == RESPONSE else _ALARMS.get(kind):
        severity, title = alarm
        finding = {"uid": event.get("request_id", event["id"]), "title": title}
        return {
            "class_uid": _DETECTION_FINDING,
            "activity_id": _CREATE,
            "severity_id": severity,
            "finding_info": finding,
        }
    if kind == RESPONSE:
        return _api_call(event)
    if event["chain"] == CONTROL_CHAIN and kind not in (actions.ChainOpened.kind, actions.ChainClosed.kind):
        return _admin_action(event)
    activity = {actions.ChainOpened.kind: _START, actions.ChainClosed.kind: _STOP}.get(kind, _OTHER)
    named = {"activity_name": kind} if activity == _OTHER else {}
    return {"class_uid": _APPLICATION_LIFECYCLE, "activity_id": activity, **named, "app": _PRODUCT}


def _api_call(event: Event) -> dict[str, Any]:
    api = {"operation": "generate", "request": {"uid": event["request_id"]}, "service": {"name": event["model"]}}
    return {
        "class_uid": _API_ACTIVITY,
        "activity_id": _CREATE,
        "severity_id": _Severity.INFORMATIONAL if event["verdict"] == "clean" else _Severity.LOW,
        "status_id": _SUCCESS if event["outcome"] == "completed" else _FAILURE,
        "status_detail": event["code"] or event["outcome"],
        "actor": {"user": {"name": event["tenant"], "credential_uid": event["key_id"]}},
        "api": api,
        "src_endpoint": {"name": event["tenant"]},  # the log holds no client addresses
    }


def _admin_action(event: Event) -> dict[str, Any]:
    """A kind of record is a noun and a verb, as in `key_revoked`."""
    noun, _, verb = event["kind"].rpartition("_")
    subject = next((str(event["detail"][name]) for name in _SUBJECTS if event["detail"].get(name)), noun)
    return {
        "class_uid": _ENTITY_MANAGEMENT,
        "activity_id": _ACTIVITIES.get(verb, _UPDATE),
        "status_id": _SUCCESS,
        "actor": {"user": {"name": event["actor"] or "server"}},
        "entity": {"name": subject, "type": noun},
    }
