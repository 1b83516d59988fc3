"""Applies again the restrictions that were imposed after a copy was taken (A11), and lists what stays live."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, func, select, update

from tenure.engine.audit.archive.catalog import ERASED
from tenure.engine.audit.evidence.restrictions import UNREADABLE, Restriction
from tenure.engine.audit.log import control, switch
from tenure.engine.audit.log.faults import FAULT_RECALLED
from tenure.engine.audit.log.pseudonyms import known_name, logged_name
from tenure.engine.audit.log.tables import tenants
from tenure.engine.audit.retention.holds import active_holds, carry_hold
from tenure.engine.audit.retention.keeper import Keeper
from tenure.engine.audit.times.clock import from_iso, iso
from tenure.gateway.tenancy import accounts, leaving
from tenure.gateway.tenancy.keys import api_keys

# What each kind of restriction does, as words around the fields of its detail.
_EFFECTS = {
    control.KEY_REVOKED: "The key {key_id} is revoked.",
    control.KEY_EXPIRY_SET: "The key {key_id} expires at {expires}.",
    control.TENANT_SUSPENDED: "The tenant {tenant!r} is suspended.",
    control.TENANT_CLOSED: "The tenant {tenant!r} is closed.",
    ERASED: "The tenant {tenant!r} is erased.",
    control.HOLD_PLACED: "The legal hold {name!r} stands.",
    control.SIGNING_KEY_ROTATED: "The signing keys before {key_id} are retired.",
    switch.DISABLED: "{model} is disabled: {reason!r}.",
    FAULT_RECALLED: "{request_id} differed when it was computed again, so boots like its own are in doubt.",
    UNREADABLE: "A restriction in {place} cannot be read, so it cannot be applied.",
}


def use_own_pseudonyms(connection: Connection, later: Sequence[Restriction]) -> None:
    """Gives each tenant from format 1 the pseudonym that it has in this copy of the log."""
    created = {entry.seq: entry.detail["tenant"] for entry in control.entries(connection, control.TENANT_CREATED)}
    own = {
        each.detail["tenant"]: logged_name(connection, created[each.tenant_created_by])
        for each in later
        if each.tenant_created_by in created
    }
    for restriction in later:
        if restriction.detail.get("tenant") in own:
            restriction.detail["tenant"] = own[restriction.detail["tenant"]]


def described(connection: Connection, later: Sequence[Restriction]) -> list[dict[str, Any]]:
    listed = []
    for each in later:
        if effect := _EFFECTS.get(each.kind):
            model = f"The model {each.detail['model']!r}" if each.detail.get("model") else "Every model"
            words = each.detail | {"tenant": known_name(connection, each.detail.get("tenant", "")), "model": model}
            listed.append({"action": each.kind, "time": iso(each.time), "effect": effect.format_map(words)})
    return listed


def carry(change: control.Change, restriction: Restriction) -> None:
    """For all kinds but an erasure. The record is made even if this copy lacks the subject, as another may have it."""
    connection, detail = change.connection, restriction.detail | restriction.link
    key, tenant = api_keys.c.key_id == detail.get("key_id"), tenants.c.pseudonym == detail.get("tenant")
    match restriction.kind:
        case control.HOLD_PLACED:
            carry_hold(change, restriction)
            return
        case control.KEY_REVOKED:
            revoked = func.coalesce(api_keys.c.revoked, restriction.time)
            connection.execute(update(api_keys).where(key).values(revoked=revoked))
        case control.KEY_EXPIRY_SET:  # a postponed expiry is no restriction, so the earlier one stays
            own = connection.scalar(select(api_keys.c.expires).where(key))
            expires = min(filter(None, (from_iso(detail["expires"]), own)))
            connection.execute(update(api_keys).where(key).values(expires=expires))
            detail["expires"] = iso(expires)
        case control.TENANT_SUSPENDED:
            suspended = func.coalesce(tenants.c.suspended, restriction.time)
            connection.execute(update(tenants).where(tenant).values(suspended=suspended))
        case control.TENANT_CLOSED if name := connection.scalar(select(tenants.c.name).where(tenant)):
            leaving.close_tenant(change, name)
    change.record(restriction.kind, **detail)


def carry_erasure(keeper: Keeper, erasure: Restriction) -> list[str]:
    """Returns what still names the tenant, in words."""
    with keeper.database.read() as connection:
        name = known_name(connection, pseudonym := erasure.detail["tenant"])
    if name != pseudonym:
        return leaving.erase_tenant(keeper, name, erasure).out_of_reach
    with keeper.change() as change:
        keeper.sign(change, ERASED, tenant=pseudonym, **erasure.link)
    return []


def live(connection: Connection) -> dict[str, Any]:
    """All that a server would honour, and the holds that would protect the evidence."""
    serving = [tenant["tenant"] for tenant in accounts.list_tenants(connection) if not tenant["suspended_at"]]

    def keys(*fields: str, admin: bool) -> list[dict[str, str]]:
        active = (key for key in accounts.list_keys(connection, admin=admin) if key["status"] == "active")
        return [{name: key[name] for name in ("key_id", *fields)} for key in active]

    models = switch.last_served(connection)
    return {
        "tenants": serving,
        "keys": [key for key in keys("tenant", admin=False) if key["tenant"] in serving],
        "admins": keys("name", "role", admin=True),
        "models": [model.name for model in models if not switch.disablings_of(connection, model)],
        "holds": list(active_holds(connection)),
    }
