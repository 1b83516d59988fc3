"""A tenant that leaves: first its service is ended, and then, if it asks, what identifies it is destroyed."""

from typing import NamedTuple

from sqlalchemy import Connection, delete, func, select, update

from tenure.engine.audit.control import Change, active_holds, is_logged_by_name, logged_name, tenants
from tenure.engine.audit.custody import Keeper, give_back, use_pseudonym
from tenure.engine.audit.records.actions import TenantClosed, TenantErased
from tenure.engine.audit.times.clock import now_ms
from tenure.engine.cluster import roster
from tenure.gateway.tenancy import keys
from tenure.gateway.tenancy.accounts import require_tenant
from tenure.gateway.tenancy.adapters.store import adapters, sweep
from tenure.gateway.tenancy.keys import AccountError, api_keys
from tenure.gateway.tenancy.limits import limits


class Erased(NamedTuple):
    pseudonym: str
    files_rewritten: int
    out_of_reach: list[str]  # what still names the tenant in this deployment, in words


def close_tenant(change: Change, name: str) -> None:
    """Revokes the tenant's keys, drains its dedicated workers and ends its requests. Closing twice changes nothing."""
    connection, now = change.connection, now_ms()
    require_tenant(connection, name)
    closing = update(tenants).where(tenants.c.name == name, tenants.c.closed.is_(None))
    if not connection.execute(closing.values(closed=now, suspended=func.coalesce(tenants.c.suspended, now))).rowcount:
        return
    for key_id in connection.scalars(select(api_keys.c.key_id).where(api_keys.c.tenant == name)).all():
        keys.revoke(change, key_id, admin=False)
    for entry in roster.read_roster(connection).values():
        if entry.tenant == name:
            roster.drain(change, entry.name)
    change.record(TenantClosed(name))


def erase_tenant(keeper: Keeper, name: str, carried: str | None = None) -> Erased:
    """The name is destroyed last, so a run that is killed can be repeated with the same name.

    `carried` is the id of an erasure from before a restore. No hold stood then, so a later one does not stop it.
    """
    keeper.require("DELETE", tenants)
    with keeper.change() as change:
        require_tenant(change.connection, name)
        if not carried:
            _require_no_hold(change.connection)
        close_tenant(change, name)
        pseudonym = logged_name(change.connection, name)
    rewritten = use_pseudonym(keeper, name=name, pseudonym=pseudonym)
    with keeper.change() as change:
        if not carried:
            _require_no_hold(change.connection)
        for table in (api_keys, limits):
            change.connection.execute(delete(table).where(table.c.tenant == name))
        change.connection.execute(delete(adapters).where(adapters.c.owner == pseudonym))
        change.connection.execute(delete(tenants).where(tenants.c.name == name))
        keeper.remember_name(change, name)
        keeper.sign(change, TenantErased(pseudonym, restriction=carried))
    sweep(keeper.database)
    left = []
    if why := give_back(keeper.database, erased_from=(api_keys, limits, tenants)):
        left.append(f"The database's files may still hold the deleted rows. {why}")
    with keeper.database.read() as connection:
        if is_logged_by_name(connection, name):
            left.append("Records from before the upgrade to format 2 hold the name, and cannot be changed.")
    return Erased(pseudonym, rewritten, left)


def _require_no_hold(connection: Connection) -> None:
    if holds := active_holds(connection):
        raise AccountError(
            f"Nobody can be erased while a legal hold stands: {', '.join(holds)}. `tenure tenants close` still works."
        )
