"""Restrictions outlive a restore (A11), because each one that is in force is also a file outside the database.

All are kept beside the checkpoints, and legal holds with the archive too. A file goes only when this log has itself
lifted its restriction. So a file that the log knows nothing of was written after the log was copied.
"""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import msgspec
from sqlalchemy import Connection, func, select

from tenure.engine.audit.archive.catalog import ERASED, REWRITTEN
from tenure.engine.audit.archive.folder import LogFolder
from tenure.engine.audit.evidence.holders import creation_under_format_1
from tenure.engine.audit.log import control, switch
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.faults import FAULT_RECALLED, read_faults, suspects
from tenure.engine.audit.log.pseudonyms import logged_name
from tenure.engine.audit.log.tables import notes
from tenure.engine.audit.records.chain import CONTROL_CHAIN

UNREADABLE = "unreadable"
_PREFIX, _SUFFIX = "restriction-", ".json"
_CARRIED = "restriction"  # in the record that applies a restriction again, the id that it had before

# For each kind of record that imposes a restriction, the field that names its subject. A later one replaces it.
_SUBJECTS = {
    control.KEY_REVOKED: "key_id",
    control.KEY_EXPIRY_SET: "key_id",
    control.TENANT_SUSPENDED: "tenant",
    control.TENANT_CLOSED: "tenant",
    ERASED: "tenant",
    REWRITTEN: "segment",
    control.HOLD_PLACED: "name",
    control.SIGNING_KEY_ROTATED: "key_id",
}
_LIFTS = {control.TENANT_RESUMED: control.TENANT_SUSPENDED, control.HOLD_RELEASED: control.HOLD_PLACED}


class Revision(NamedTuple):
    """It changes whenever a restriction is imposed or lifted, or a fault is found."""

    holds: int | None
    others: int | None
    faults: int

    @classmethod
    def of(cls, connection: Connection) -> "Revision":
        def last(*kinds: str) -> int | None:
            newest = select(func.max(notes.c.seq)).where(notes.c.chain == CONTROL_CHAIN, notes.c.kind.in_(kinds))
            return cast(int | None, connection.scalar(newest))

        others = last(*_SUBJECTS, *_LIFTS, switch.DISABLED, switch.ENABLED)
        return cls(last(control.HOLD_PLACED, control.HOLD_RELEASED), others, len(read_faults(connection)))


class Restriction(msgspec.Struct, frozen=True):
    """A copy of the control record that imposed it. This is a stored format."""

    id: str
    kind: str
    time: int = 0
    actor: str | None = None
    detail: dict[str, Any] = {}
    # Each copy of a log from format 1 gives a tenant another pseudonym. The record that created it is the same in all.
    tenant_created_by: int | None = None
    version: int = 1

    @property
    def link(self) -> dict[str, Any]:
        """For the detail of the record that applies it again, by which the log then knows it."""
        return {_CARRIED: self.id}


def keep(database: Database, shelf: LogFolder, only: str | None = None) -> bool:
    """Makes the files agree with the log, and returns whether any changed. `only` is the one kind to keep."""
    kept = _ids_on(shelf)
    with database.read() as connection:
        standing = {each.id: each for each in _in_force(connection) if only in (None, each.kind)}
        lifted = (kept - standing.keys()) & _known(connection)
        new = [_with_tenant(connection, standing[name]) for name in standing.keys() - kept]
    for restriction in new:
        shelf.put(f"{_PREFIX}{restriction.id}{_SUFFIX}", msgspec.json.encode(restriction))
    for name in lifted:
        shelf.remove(f"{_PREFIX}{name}{_SUFFIX}")
    return bool(new or lifted)


def unknown_to(database: Database, *shelves: LogFolder) -> list[Restriction]:
    """The restrictions on the shelves that the log has no record of, oldest first."""
    kept = {name: shelf for shelf in shelves for name in _ids_on(shelf)}  # before the log, which is then no older
    with database.read() as connection:
        unknown = kept.keys() - _known(connection) if kept else set()
    found = (_read(kept[name], name) for name in unknown)
    return sorted(filter(None, found), key=lambda restriction: (restriction.time, restriction.id))


def is_carried(entry: control.Entry) -> bool:
    return _CARRIED in entry.detail


def _in_force(connection: Connection) -> Iterator[Restriction]:
    standing: dict[tuple[str, str], control.Entry] = {}
    for entry in control.entries(connection, *_SUBJECTS, *_LIFTS):
        kind = _LIFTS.get(entry.kind, entry.kind)
        if "tenant" in entry.detail:  # format 1 logged the name
            entry.detail["tenant"] = logged_name(connection, str(entry.detail["tenant"]))
        subject = kind, str(entry.detail.get(_SUBJECTS[kind]))
        if entry.kind in _LIFTS or (kind == control.KEY_EXPIRY_SET and not entry.detail.get("expires")):
            standing.pop(subject, None)
        else:
            standing[subject] = entry
    yield from map(_restriction_of, standing.values())
    for thrown in switch.thrown(connection):
        # A switch on every model is over once each of them has been enabled by name.
        if not thrown.is_on_every_model or not thrown.spared or any(map(thrown.stops, switch.last_served(connection))):
            yield _restriction_of(thrown.entry, stopped=msgspec.to_builtins(thrown.stopped))
    yield from _faults(connection)


def _faults(connection: Connection) -> Iterator[Restriction]:
    """A fault is no restriction, but a restore must not lose it either, since it casts doubt on earlier boots."""
    times = {fault.request_id: fault.time for fault in read_faults(connection)}
    for row in connection.execute(select(suspects)).all() if times else ():
        name = hashlib.sha256(ascii(tuple(row)).encode()).hexdigest()[:16]
        yield Restriction(f"fault-{name}", FAULT_RECALLED, times.get(row.request_id, 0), detail=row._asdict())


def _known(connection: Connection) -> set[str]:
    imposed = control.entries(connection, *_SUBJECTS, switch.DISABLED)
    restores = control.entries(connection, control.BACKUP_RESTORED)
    return {
        *(_restriction_of(entry).id for entry in imposed),
        *(name for restore in restores for name in restore.detail.get("restrictions", ())),
        *(fault.id for fault in _faults(connection)),
    }


def _restriction_of(entry: control.Entry, **more: object) -> Restriction:
    name = str(entry.detail.get(_CARRIED) or f"{entry.seq}-{entry.time}")
    return Restriction(name, entry.kind, entry.time, entry.actor, entry.detail | more)


def _with_tenant(connection: Connection, restriction: Restriction) -> Restriction:
    if tenant := restriction.detail.get("tenant"):
        return msgspec.structs.replace(restriction, tenant_created_by=creation_under_format_1(connection, tenant))
    return restriction


def _ids_on(shelf: LogFolder) -> set[str]:
    files = (name for name in shelf.sizes() if name.startswith(_PREFIX) and name.endswith(_SUFFIX))
    return {name.removeprefix(_PREFIX).removesuffix(_SUFFIX) for name in files}


def _read(shelf: LogFolder, name: str) -> Restriction | None:
    if (content := shelf.get(f"{_PREFIX}{name}{_SUFFIX}")) is None:  # it was lifted just now
        return None
    try:
        return msgspec.structs.replace(msgspec.json.decode(content, type=Restriction), id=name)
    except msgspec.MsgspecError:
        return Restriction(name, UNREADABLE, detail={"place": shelf.location})
