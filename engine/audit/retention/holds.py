"""Legal holds, which stop expiry and erasure. A hold's state is its latest record in the control chain."""

from typing import NamedTuple

from msgspec.structs import replace
from sqlalchemy import Connection

from tenure.engine.audit.errors import BadQuestion, NotFound
from tenure.engine.audit.log import control
from tenure.engine.audit.records.actions import HoldPlaced, HoldReleased
from tenure.engine.audit.times.clock import iso, now_ms
from tenure.engine.audit.times.parsing import parse_period, require_one_reading
from tenure.engine.audit.times.period import Period

_NAME_LENGTH = 100


class Hold(NamedTuple):
    name: str
    period: Period
    reason: str
    placed: int
    is_carried: bool  # it was first placed on another copy of the log

    def shown(self) -> dict[str, object]:
        return {"name": self.name, **self.period.shown(), "reason": self.reason, "placed_at": iso(self.placed)}


def active_holds(connection: Connection) -> dict[str, Hold]:
    holds = {}
    for _, time, _, action, _ in control.entries(connection, HoldPlaced, HoldReleased):
        if isinstance(action, HoldPlaced):
            period = Period(*action.period)
            holds[action.name] = Hold(action.name, period, action.reason, time, is_carried=bool(action.restriction))
        elif isinstance(action, HoldReleased):
            holds.pop(action.name, None)
    return holds


def place_hold(change: control.Change, name: str, *, since: str | None, until: str | None, reason: str) -> Hold:
    require_one_reading(since, "since")
    require_one_reading(until, "until")
    period = parse_period(since, until, now_ms())
    if not (name.strip() and name.isprintable() and len(name) <= _NAME_LENGTH):
        raise BadQuestion(f"{name!r} cannot name a hold. Use 1 to {_NAME_LENGTH} printable characters.", "name")
    if name in active_holds(change.connection):
        raise BadQuestion(f"There is already a hold named {name!r}. To widen it, place one under a new name.", "name")
    change.record(HoldPlaced(name, period, reason))
    return active_holds(change.connection)[name]


def carry_hold(change: control.Change, hold: HoldPlaced) -> None:
    """Places a hold that another copy of the log had. It never takes the place of one with the same name."""
    namesake = active_holds(change.connection).get(hold.name)
    is_taken = namesake and namesake.period != hold.period
    change.record(replace(hold, name=f"{hold.name} ({hold.restriction})") if is_taken else hold)


def release_hold(change: control.Change, name: str) -> None:
    if name not in active_holds(change.connection):
        raise NotFound(f"There is no hold named {name!r}. `tenure audit holds` lists them.")
    change.record(HoldReleased(name))
