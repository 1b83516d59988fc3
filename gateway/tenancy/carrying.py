"""Applies again the restrictions that were imposed after a copy was taken (A11), and lists what stays live."""

from typing import Any

from msgspec.structs import replace
from sqlalchemy import Connection, delete, func, select, update

from tenure.engine.audit import control
from tenure.engine.audit.control import known_name, tenants
from tenure.engine.audit.custody import Keeper, Restriction
from tenure.engine.audit.records.actions import (
    AdapterRemoved,
    KeyExpirySet,
    KeyRevoked,
    TenantClosed,
    TenantErased,
    TenantSuspended,
)
from tenure.engine.audit.times.clock import from_iso, iso
from tenure.gateway.tenancy import accounts, leaving
from tenure.gateway.tenancy.adapters.store import EVERYONE, OFFERED, WITH_OWNERS, adapters
from tenure.gateway.tenancy.keys import api_keys


def carry(change: control.Change, restriction: Restriction) -> None:
    """Not for an erasure or a hold. The record is made even if this copy lacks the subject, as another may have it."""
    connection, action, tenant = change.connection, restriction.again, tenants.c.pseudonym == restriction.tenant
    match action:
        case KeyRevoked(key_id):
            revoked = func.coalesce(api_keys.c.revoked, restriction.time)
            connection.execute(update(api_keys).where(api_keys.c.key_id == key_id).values(revoked=revoked))
        case KeyExpirySet(key_id, str(carried)):  # a postponed expiry is no restriction, so the earlier one stays
            own = connection.scalar(select(api_keys.c.expires).where(api_keys.c.key_id == key_id))
            expires = min(filter(None, (from_iso(carried), own)))
            connection.execute(update(api_keys).where(api_keys.c.key_id == key_id).values(expires=expires))
            action = replace(action, expires=iso(expires))
        case AdapterRemoved(adapter_id=adapter_id):  # the next server sweeps up its chunks
            connection.execute(delete(adapters).where(adapters.c.adapter_id == adapter_id))
        case TenantSuspended():
            suspended = func.coalesce(tenants.c.suspended, restriction.time)
            connection.execute(update(tenants).where(tenant).values(suspended=suspended))
        case TenantClosed() if name := connection.scalar(select(tenants.c.name).where(tenant)):
            leaving.close_tenant(change, name)
    change.record(action)


def carry_erasure(keeper: Keeper, erasure: Restriction) -> list[str]:
    """Returns what still names the tenant, in words."""
    with keeper.database.read() as connection:
        name = known_name(connection, pseudonym := str(erasure.tenant))
    if name != pseudonym:
        return leaving.erase_tenant(keeper, name, erasure.id).out_of_reach
    with keeper.change() as change:
        keeper.sign(change, TenantErased(pseudonym, restriction=erasure.id))
    return []


def live(connection: Connection) -> dict[str, Any]:
    """The tenants, keys and adapters that a server would honour."""
    serving = [tenant["tenant"] for tenant in accounts.list_tenants(connection) if not tenant["suspended_at"]]

    def keys(*fields: str, admin: bool) -> list[dict[str, str]]:
        active = (key for key in accounts.list_keys(connection, admin=admin) if key["status"] == "active")
        return [{name: key[name] for name in ("key_id", *fields)} for key in active]

    owner = func.coalesce(tenants.c.name, EVERYONE).label("tenant")
    offered = select(adapters.c.adapter_id, owner, adapters.c.digest).select_from(WITH_OWNERS).where(OFFERED)
    return {
        "tenants": serving,
        "keys": [key for key in keys("tenant", admin=False) if key["tenant"] in serving],
        "admins": keys("name", "role", admin=True),
        "adapters": [row._asdict() for row in connection.execute(offered.where(tenants.c.suspended.is_(None)))],
    }
