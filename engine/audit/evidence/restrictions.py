"""Restrictions outlive a restore (A11), because each one that is in force is also a file outside the database.

All are kept beside the checkpoints, and legal holds with the archive too. A file goes only when this log has itself
lifted its restriction. So a file that the log knows nothing of was written after the log was copied.
"""

import hashlib
import json
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import msgspec
from msgspec.structs import replace
from sqlalchemy import Connection, func, select

from tenure.engine.audit.archive.folder import LogFolder
from tenure.engine.audit.evidence.holders import creation_under_format_1
from tenure.engine.audit.log import control, switch
from tenure.engine.audit.log.database import Database
from tenure.engine.audit.log.faults import read_faults, suspects
from tenure.engine.audit.log.pseudonyms import logged_name
from tenure.engine.audit.log.tables import notes
from tenure.engine.audit.records import actions
from tenure.engine.audit.records.actions import Action
from tenure.engine.audit.records.chain import CONTROL_CHAIN
from tenure.engine.audit.records.stored import Stored

_PREFIX, _SUFFIX = "restriction-", ".json"

_STANDING = [each for each in actions.ACTIONS if each.subject or each.lifts]
RESTRICTING: list[type[Action]] = [*_STANDING, actions.ModelDisabled, actions.ModelEnabled]
_KEPT = {each.kind: each for each in actions.ACTIONS if each.subject or each.effect}


class Revision(NamedTuple):
    """It changes whenever a restriction is imposed or lifted, or a fault is found."""

    holds: int | None
    others: int | None
    faults: int

    @classmethod
    def of(cls, connection: Connection) -> "Revision":
        def last(*types: type[Action]) -> int | None:
            kinds = [each.kind for each in types]
            newest = select(func.max(notes.c.seq)).where(notes.c.chain == CONTROL_CHAIN, notes.c.kind.in_(kinds))
            return cast(int | None, connection.scalar(newest))

        return cls(last(actions.HoldPlaced, actions.HoldReleased), last(*RESTRICTING), len(read_faults(connection)))


class UnreadableRestriction(Action, frozen=True):
    kind, effect = "unreadable", "A restriction in {place} cannot be read, so it cannot be applied."
    place: str


class RestrictionFile(Stored, frozen=True):
    id: str
    action: str = msgspec.field(name="kind")
    time: int
    actor: str | None
    detail: dict[str, Any]
    tenant_created_by: int | None


class Restriction(NamedTuple):
    """A copy of the control record that imposed it."""

    id: str
    time: int
    actor: str | None
    action: Action
    # Each copy of a log from format 1 gives a tenant another pseudonym. The record that created it is the same in all.
    tenant_created_by: int | None = None

    @property
    def tenant(self) -> str | None:
        return getattr(self.action, "tenant", None)

    @property
    def again(self) -> Action:
        """The record that applies it again, by which the log then knows it."""
        return replace(self.action, restriction=self.id)

    def of_tenant(self, pseudonym: str) -> "Restriction":
        return self._replace(action=self.action.of(self.action.fields() | {"tenant": pseudonym}))


def keep(database: Database, shelf: LogFolder, only: type[Action] = Action) -> bool:
    """Makes the files agree with the log, and returns whether any changed. `only` is the one kind to keep."""
    kept = _ids_on(shelf)
    with database.read() as connection:
        standing = {each.id: each for each in _in_force(connection) if isinstance(each.action, only)}
        lifted = (kept - standing.keys()) & _known(connection)
        new = [_file_of(connection, standing[name]) for name in standing.keys() - kept]
    for file in new:
        shelf.put(f"{_PREFIX}{file.id}{_SUFFIX}", json.dumps(file.fields()).encode())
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


def _in_force(connection: Connection) -> Iterator[Restriction]:
    standing: dict[tuple[type[Action], str], Restriction] = {}
    for restriction in map(_restriction_of, control.entries(connection, *_STANDING)):
        if restriction.tenant:  # format 1 logged the name
            restriction = restriction.of_tenant(logged_name(connection, restriction.tenant))
        action = restriction.action
        kind = action.lifts or type(action)
        subject = kind, getattr(action, str(kind.subject))
        if action.lifts or (isinstance(action, actions.KeyExpirySet) and not action.expires):
            standing.pop(subject, None)
        else:
            standing[subject] = restriction
    yield from standing.values()
    for thrown in switch.thrown(connection):
        # A switch on every model is over once each of them has been enabled by name.
        if not thrown.is_on_every_model or not thrown.spared or any(map(thrown.stops, switch.last_served(connection))):
            disabling = replace(thrown.entry.detail, stopped=tuple(thrown.stopped))
            yield _restriction_of(thrown.entry)._replace(action=disabling)
    yield from _faults(connection)


def _faults(connection: Connection) -> Iterator[Restriction]:
    """A fault is no restriction, but a restore must not lose it either, since it casts doubt on earlier boots."""
    times = {fault.request_id: fault.time for fault in read_faults(connection)}
    for row in connection.execute(select(suspects)).all() if times else ():
        name = hashlib.sha256(ascii(tuple(row)).encode()).hexdigest()[:16]
        yield Restriction(f"fault-{name}", times.get(row.request_id, 0), None, actions.FaultRecalled(*row))


def _known(connection: Connection) -> set[str]:
    imposed = control.entries(connection, *_KEPT.values())
    restores = control.entries(connection, actions.BackupRestored)
    return {
        *(_restriction_of(entry).id for entry in imposed),
        *(name for restore in restores for name in restore.detail.restrictions),
        *(fault.id for fault in _faults(connection)),
    }


def _restriction_of(entry: control.Entry[Action]) -> Restriction:
    return Restriction(entry.detail.restriction or f"{entry.seq}-{entry.time}", entry.time, entry.actor, entry.detail)


def _file_of(connection: Connection, restriction: Restriction) -> RestrictionFile:
    name, time, actor, action, _ = restriction
    created_by = creation_under_format_1(connection, restriction.tenant) if restriction.tenant else None
    return RestrictionFile(name, action.kind, time, actor, action.fields(), created_by)


def _ids_on(shelf: LogFolder) -> set[str]:
    files = (name for name in shelf.sizes() if name.startswith(_PREFIX) and name.endswith(_SUFFIX))
    return {name.removeprefix(_PREFIX).removesuffix(_SUFFIX) for name in files}


def _read(shelf: LogFolder, name: str) -> Restriction | None:
    if (content := shelf.get(f"{_PREFIX}{name}{_SUFFIX}")) is None:  # it was lifted just now
        return None
    try:
        file = RestrictionFile.of(json.loads(content))
        return Restriction(name, file.time, file.actor, _KEPT[file.action].of(file.detail), file.tenant_created_by)
    except (KeyError, TypeError, ValueError):
        return Restriction(name, 0, None, UnreadableRestriction(shelf.location))
