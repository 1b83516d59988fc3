"""Legal holds, which stop expiry and erasure. A hold's state is its latest record in the control chain."""

from typing import NamedTuple

from sqlalchemy import Connection

from tenure.engine.audit.errors import BadQuestion, NotFound
from tenure.engine.audit.evidence.restrictions import Restriction
from tenure.engine.audit.log import control
from tenure.engine.audit.times.clock import iso, now_ms
from tenure.engine.audit.times.parsing import parse_period, require_one_reading
from tenure.engine.audit.times.period import Period

_NAME_LENGTH = 100


class Hold(NamedTuple):
    name: str
    period: Period
    reason: str
    placed: int

    def shown(self) -> dict[str, object]:
        return {"name": self.name, **self.period.shown(), "reason": self.reason, "placed_at": iso(self.placed)}


def active_holds(connection: Connection) -> dict[str, Hold]:
    holds = {}
    for _, time, kind, detail, _ in control.entries(connection, control.HOLD_PLACED, control.HOLD_RELEASED):
        if kind == control.HOLD_PLACED:
            holds[detail["name"]] = Hold(detail["name"], Period(*detail["period"]), detail["reason"], time)
        else:
            holds.pop(detail["name"], None)
    return holds


def held_period(since: str | None, until: str | None) -> Period:
    require_one_reading(since, "since")
    require_one_reading(until, "until")
    return parse_period(since, until, now_ms())


def place_hold(change: control.Change, name: str, period: Period, reason: str) -> Hold:
    if not (name.strip() and name.isprintable() and len(name) <= _NAME_LENGTH):
        raise BadQuestion(f"{name!r} cannot name a hold. Use 1 to {_NAME_LENGTH} printable characters.", "name")
    if name in active_holds(change.connection):
        raise BadQuestion(f"There is already a hold named {name!r}. To widen it, place one under a new name.", "name")
    change.record(control.HOLD_PLACED, name=name, period=period, reason=reason)
    return active_holds(change.connection)[name]


def carry_hold(change: control.Change, hold: Restriction) -> None:
    """Places a hold that another copy of the log had. It never takes the place of one with the same name."""
    standing, name = active_holds(change.connection), hold.detail["name"]
    if name in standing and standing[name].period != Period(*hold.detail["period"]):
        name = f"{name} ({hold.id})"
    change.record(control.HOLD_PLACED, **hold.detail | hold.link | {"name": name})


def release_hold(change: control.Change, name: str) -> None:
    if name not in active_holds(change.connection):
        raise NotFound(f"There is no hold named {name!r}. `tenure audit holds` lists them.")
    change.record(control.HOLD_RELEASED, name=name)
