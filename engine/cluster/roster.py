"""Which workers there should be, and which there are. Both are read from the control chain.

Each worker belongs to a cell, and serves only that cell's gateways. No KV passes between cells, so each cell's chains
are replayed by themselves.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

from sqlalchemy import Connection

from tenure.engine.api import roles_of
from tenure.engine.audit.control import Change, Registration, entries, known_name, logged_name, registrations
from tenure.engine.audit.errors import Mistake
from tenure.engine.audit.records.actions import Member, WorkerAdded, WorkerDrained, WorkerRefused

DEFAULT_CELL = "default"


class RosterError(Mistake):
    pass


class NoSuchWorker(RosterError):
    pass


class RosterEntry(NamedTuple):
    """A worker that an operator has asked for."""

    name: str
    pool: str
    tenant: str | None = None
    pool_tokens: int | None = None
    drained: bool = False
    pseudonym: str | None = None  # the tenant's
    cell: str = DEFAULT_CELL
    model: str | None = None  # set if the cell's gateways have several


def read_roster(connection: Connection) -> dict[str, RosterEntry]:
    found: dict[str, RosterEntry] = {}
    for action in (entry.detail for entry in entries(connection, WorkerAdded, WorkerDrained)):
        if isinstance(action, WorkerAdded):
            tenant = action.tenant and known_name(connection, action.tenant)
            pseudonym = tenant and logged_name(connection, tenant)
            found[action.name] = RosterEntry(**action.fields())._replace(tenant=tenant, pseudonym=pseudonym)
        elif isinstance(action, WorkerDrained) and action.name in found:
            found[action.name] = found[action.name]._replace(drained=True)
    return found


def members_of(boots: list[Registration], cluster: str | None) -> dict[int, Member]:
    """Returns the workers whose chains are open, by chain. If `cluster` is None, those of every cluster."""
    present = (boot for boot in boots if not boot.end and cluster in (None, boot.detail.cluster))
    return {boot.chain: boot.detail.worker for boot in present if boot.detail.worker}


def cells(connection: Connection) -> list[str]:
    return sorted({entry.cell for entry in read_roster(connection).values() if not entry.drained})


def add(
    change: Change,
    pool: str,
    tenant: str | None = None,
    pool_tokens: int | None = None,
    cell: str | None = None,
    model: str | None = None,
) -> str:
    """Adds a worker to a cell and a model that exist, since only that cell's gateways would start it."""
    known = cells(change.connection) or [DEFAULT_CELL]
    if cell is None and len(known) > 1:
        raise RosterError(f"Say which cell the worker is for: {', '.join(known)}.")
    if cell is not None and cell not in known:
        raise RosterError(f"There is no cell {cell!r}. There are: {', '.join(known)}. `serve --cell` makes a new one.")
    cell = cell or known[0]
    models = sorted({entry.model for entry in _in_cell(change.connection, cell) if entry.model})
    if models and model not in models:
        raise RosterError(f"Say which of the cell's models the worker is for: {', '.join(models)}.")
    model = model if models else None
    own = {entry.name for entry in _in_cell(change.connection, cell) if entry.model == model}
    running = [member for member in members_of(registrations(change.connection), None).values() if member.name in own]
    if any(pool not in roles_of(member.traits.get("task", "generate")) for member in running):
        raise RosterError("That model generates no tokens, so it needs no decode worker. Add a prefill worker.")
    return _add(change, pool, tenant, pool_tokens, cell, model)


def _add(change: Change, pool: str, tenant: str | None, pool_tokens: int | None, cell: str, model: str | None) -> str:
    """The name has never been used, so a dedicated worker has never served another tenant."""
    name = f"{pool}-{sum(entry.pool == pool for entry in read_roster(change.connection).values())}"
    change.record(WorkerAdded(name=name, pool=pool, tenant=tenant, pool_tokens=pool_tokens, cell=cell, model=model))
    return name


def drain(change: Change, name: str) -> None:
    if not (entry := read_roster(change.connection).get(name)):
        raise NoSuchWorker(f"There is no worker {name!r}. `tenure workers list` shows them.")
    if _shared(change.connection, entry.pool, entry.cell, entry.model) == [name]:
        raise RosterError(f"{name} is the last shared {entry.pool} worker. Add another first, or disable the model.")
    if not entry.drained:
        change.record(WorkerDrained(name))


def retire(change: Change, cell: str) -> list[str]:
    """Drains the cell's workers that no running gateway can use, and returns their names."""
    if cell not in (known := cells(change.connection)):
        raise RosterError(f"There is no cell {cell!r}. There are: {', '.join(known) or 'none'}.")
    running = [boot for boot in registrations(change.connection) if boot.serves and not boot.end]
    gateways = [boot for boot in running if boot.detail.cluster and boot.detail.settings["cell"] == cell]
    if unused := drain_all_but(change, cell, {label for boot in gateways for label in boot.detail.models or [None]}):
        return unused
    boots = ", ".join(str(boot.chain) for boot in gateways)
    raise RosterError(f"The cell {cell!r} is still in use. First stop its gateways, whose boots are: {boots}.")


def drain_all_but(change: Change, cell: str, models: Collection[str | None]) -> list[str]:
    unused = [entry.name for entry in _in_cell(change.connection, cell) if entry.model not in models]
    for name in unused:
        change.record(WorkerDrained(name))
    return unused


def set_count(change: Change, pool: str, count: int | None, cell: str = DEFAULT_CELL, model: str | None = None) -> None:
    """Adds or drains workers until the cell has `count` shared ones of that kind. None ensures that there is one."""
    shared = _shared(change.connection, pool, cell, model)
    count = (len(shared) or 1) if count is None else count
    for name in shared[count:]:
        change.record(WorkerDrained(name))
    for _ in range(count - len(shared)):
        _add(change, pool, None, None, cell, model)


def ever_refused(connection: Connection) -> set[str]:
    return {entry.detail.name for entry in entries(connection, WorkerRefused)}


def described(connection: Connection) -> list[dict[str, Any]]:
    boots = registrations(connection)
    started = {member.name: (chain, member) for chain, member in members_of(boots, None).items()}
    # Each start of a gateway checks its cell's workers again, so only refusals since the latest such start count.
    latest = {boot.detail.cluster: boot.chain for boot in boots if boot.serves}
    checked = {boot.chain: latest.get(boot.detail.cluster, 0) for boot in boots}
    refusals = {
        refusal.chain: refusal.reason
        for seq, _, _, refusal, _ in entries(connection, WorkerRefused)
        if seq > checked.get(refusal.chain, 0)
    }
    setups = {boot.chain: boot.detail for boot in boots}
    rows = []
    for entry in read_roster(connection).values():
        chain, member = started.get(entry.name, (None, None))
        present = "draining" if entry.drained else "refused" if chain in refusals else "started"
        state = present if member else "wanted"
        setup = setups[chain] if chain else None
        if member or not entry.drained:
            rows.append(
                {"name": entry.name, "pool": entry.pool, "tenant": entry.tenant, "state": state}
                | {"boot": chain, "host": member and member.host, "pool_tokens": member and member.pool_tokens}
                | {"ranks": member and member.ranks, "cell": entry.cell, "model": entry.model}
                | {name: setup and getattr(setup, name) for name in ("processor", "instruction_set", "arithmetic")}
                | {"build": member and member.traits["build"], "problem": refusals.get(chain or 0)}
            )
    return rows


def _shared(connection: Connection, pool: str, cell: str, model: str | None) -> list[str]:
    shared = (entry for entry in _in_cell(connection, cell) if not entry.tenant)
    return [entry.name for entry in shared if (entry.pool, entry.model) == (pool, model)]


def _in_cell(connection: Connection, cell: str) -> list[RosterEntry]:
    return [entry for entry in read_roster(connection).values() if entry.cell == cell and not entry.drained]
