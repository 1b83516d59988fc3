"""The kill switch. Its state follows from the control chain's records, so it cannot change without one.

A switch is thrown on a model's weights, and follows them through any rename. It also stops whatever else is served
under the name that it was thrown by, until that name, or every model that it has stopped, is enabled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import Connection

from tenure.engine.audit.errors import BadQuestion
from tenure.engine.audit.log.control import Change, Entry, Registration, entries, registrations
from tenure.engine.audit.log.models import identities, pointed_to
from tenure.engine.audit.records.actions import ModelDisabled, ModelEnabled, ModelIdentity
from tenure.engine.audit.times.clock import iso

_MOST_EARLIER = 10


class Disabling(NamedTuple):
    reason: str
    actor: str | None
    time: int


@dataclass
class Thrown:
    """A disabling that still stops something."""

    entry: Entry[ModelDisabled]
    name: str | None  # whatever is served under this is stopped too. None once it has been enabled
    stopped: list[ModelIdentity]
    spared: list[ModelIdentity] = field(default_factory=list)  # of a switch on every model, those enabled since

    @property
    def is_on_every_model(self) -> bool:
        return self.entry.detail.model is None

    def stops(self, model: ModelIdentity) -> bool:
        if self.is_on_every_model:  # twins have only their names to tell them apart
            return not any(
                each.is_served_as(model) and (each.name == model.name or not each.twins) for each in self.spared
            )
        return self.name in model.names or any(each.is_served_as(model) for each in self.stopped)

    def lift_for(self, model: ModelIdentity) -> None:
        self.spared.append(model)
        self.stopped = [each for each in self.stopped if not each.is_served_as(model)]
        if self.name in model.names or not self.stopped:
            self.name = None


def shown(model: str, disablings: Sequence[Disabling]) -> dict[str, object]:
    """The latest disabling comes first. The earliest ones are listed too, since a later reason must not hide a leak."""
    listed = [{"reason": why, "disabled_by": who, "disabled_at": iso(when)} for why, who, when in disablings]
    latest = listed[0] if listed else dict.fromkeys(("reason", "disabled_by", "disabled_at"))
    return {"model": model, "enabled": not listed, **latest, "earlier": listed[1:][-_MOST_EARLIER:]}


def disablings_of(connection: Connection, model: ModelIdentity) -> list[Disabling]:
    """Each time that the model was disabled since it was last enabled, the latest first."""
    moves = [switch.entry for switch in thrown(connection) if switch.stops(model)]
    return [Disabling(move.detail.reason, move.actor, move.time) for move in reversed(moves)]


def thrown(connection: Connection) -> list[Thrown]:
    moves: list[Entry[Any]] = []
    for move in entries(connection, ModelDisabled, ModelEnabled):
        moves = [] if isinstance(move.detail, ModelEnabled) and move.detail.model is None else [*moves, move]
    if not moves:
        return []
    boots, found = [boot for boot in registrations(connection) if boot.serves], list[Thrown]()
    events: list[Entry[Any] | Registration] = [*moves, *(boot for boot in boots if boot.chain > moves[0].seq)]
    for event in sorted(events, key=lambda event: event[0]):  # a boot's number is the seq that registers it
        if isinstance(event, Registration):
            for switch in found:
                switch.stopped += [model for model in identities(event.models) if switch.name in model.names]
        elif isinstance(event.detail, ModelDisabled):
            found.append(Thrown(event, event.detail.model, list(event.detail.stopped) or _meant_by(event, boots)))
        else:
            for model in _meant_by(event, boots):
                for switch in found:
                    switch.lift_for(model)
    return [switch for switch in found if switch.is_on_every_model or switch.name or switch.stopped]


def disable(change: Change, model: str | None, reason: str) -> None:
    """With no model named, all are disabled."""
    require_known(change.connection, model)
    change.record(ModelDisabled(model, reason.strip() or f"by {change.actor}"))


def last_served(connection: Connection) -> list[ModelIdentity]:
    """The models of the last server to start."""
    servers = [boot for boot in registrations(connection) if boot.serves]
    return identities(servers[-1].models) if servers else []


def still_enabled(connection: Connection) -> list[str]:
    return [model.name for model in last_served(connection) if not disablings_of(connection, model)]


def _meant_by(move: Entry[ModelDisabled | ModelEnabled], boots: Sequence[Registration]) -> list[ModelIdentity]:
    if (name := move.detail.model) is None:
        return []
    return pointed_to(name, boots, move.seq) or [ModelIdentity((name,), name)]


def require_known(connection: Connection, name: str | None) -> None:
    """Without this check, disabling a mistyped name would report success and stop nothing."""
    if name is None or pointed_to(name, boots := registrations(connection)):
        return
    if not any(name == switch.name for switch in thrown(connection)):
        served = sorted({model.name for boot in boots if boot.serves for model in identities(boot.models)})
        advice = f"Name one of {served}, or none to mean all." if served else "Name none, to mean every model."
        raise BadQuestion(f"No server here has served {name[:200]!r}. {advice}", "model")
