"""Tenants, admins and their keys. Every change commits together with its record in the control chain."""

import hashlib
import re
import secrets
from enum import StrEnum
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, column, func, insert, select, table, update

from tenure.engine.audit.clock import iso, now_ms
from tenure.engine.audit.control import Change
from tenure.engine.audit.tables import tenants

api_keys = table("api_keys", *map(column, ("key_id", "digest", "tenant", "admin", "role", "created", "revoked")))

_NAME_LENGTH = 100


class Role(StrEnum):
    MONITOR = "monitor"
    AUDITOR = "auditor"
    OPERATOR = "operator"


class AccountError(Exception):
    pass


class BadName(AccountError):
    pass


class NewKey(NamedTuple):
    key_id: str
    api_key: str  # shown once, and never stored


def key_digest(api_key: str) -> str:
    """A key has 256 random bits, so a fast, unsalted hash gives nothing to guess at."""
    return hashlib.sha256(api_key.encode(errors="backslashreplace")).hexdigest()


def create_tenant(change: Change, name: str, *, prefix_cache: bool = True) -> NewKey:
    _check_name(name)
    if _tenant_exists(change.connection, name):
        raise AccountError(f"The tenant {name!r} already exists. `tenure keys create` gives it another key.")
    change.connection.execute(insert(tenants).values(name=name, created=now_ms(), prefix_cache=int(prefix_cache)))
    change.record("tenant_created", tenant=name, prefix_cache=prefix_cache)
    return create_key(change, name)


def update_tenant(change: Change, name: str, *, prefix_cache: bool) -> None:
    require_tenant(change.connection, name)
    change.connection.execute(update(tenants).where(tenants.c.name == name).values(prefix_cache=int(prefix_cache)))
    change.record("tenant_updated", tenant=name, prefix_cache=prefix_cache)


def create_key(change: Change, tenant: str) -> NewKey:
    require_tenant(change.connection, tenant)
    return _mint(change, "tnr_", tenant=tenant)


def create_admin(change: Change, name: str, role: Role) -> NewKey:
    _check_name(name)
    return _mint(change, "tnr_admin_", admin=name, role=role.value)


def revoke_key(change: Change, key_id: str, *, admin: bool) -> None:
    """Revoking a key twice changes nothing."""
    this_key = api_keys.c.key_id == key_id
    found = change.connection.execute(select(api_keys.c.revoked).where(this_key, _is_admin_key(admin))).first()
    if found is None:
        kind, command = ("admin", "admins") if admin else ("tenant", "keys")
        raise AccountError(f"No {kind} key has that id. Ids begin with key_, and `tenure {command} list` shows them.")
    if found.revoked is None:
        change.connection.execute(update(api_keys).where(this_key).values(revoked=now_ms()))
        change.record("key_revoked", key_id=key_id)


def require_tenant(connection: Connection, name: str) -> None:
    if not _tenant_exists(connection, name):
        raise AccountError(f"There is no tenant {name!r}. `tenure tenants list` shows them.")


def list_tenants(connection: Connection) -> list[dict[str, Any]]:
    active = select(func.count()).where(api_keys.c.tenant == tenants.c.name, api_keys.c.revoked.is_(None))
    rows = connection.execute(select(tenants, active.scalar_subquery()).order_by(tenants.c.name))
    return [
        {"tenant": name, "created_at": iso(created), "active_keys": keys, "prefix_cache": bool(cache)}
        for name, created, cache, keys in rows
    ]


def list_keys(connection: Connection, *, admin: bool, tenant: str | None = None) -> list[dict[str, Any]]:
    query = select(api_keys).where(_is_admin_key(admin)).order_by(api_keys.c.created, api_keys.c.key_id)
    if tenant is not None:
        require_tenant(connection, tenant)
        query = query.where(api_keys.c.tenant == tenant)
    return [
        {
            "key_id": key.key_id,
            **({"name": key.admin, "role": key.role} if admin else {"tenant": key.tenant}),
            "created_at": iso(key.created),
            "revoked_at": key.revoked and iso(key.revoked),
        }
        for key in connection.execute(query)
    ]


def _is_admin_key(admin: bool) -> ColumnElement[bool]:
    return api_keys.c.admin.is_not(None) if admin else api_keys.c.admin.is_(None)


def _tenant_exists(connection: Connection, name: str) -> bool:
    return name.isprintable() and connection.scalar(select(tenants.c.name).where(tenants.c.name == name)) is not None


def _mint(change: Change, prefix: str, **owner: str) -> NewKey:
    key = NewKey(f"key_{secrets.token_hex(8)}", prefix + secrets.token_hex(32))
    row = {"key_id": key.key_id, "digest": key_digest(key.api_key), "created": now_ms()}
    change.connection.execute(insert(api_keys).values(row | owner))
    change.record("key_created", key_id=key.key_id, **owner)
    return key


def _check_name(name: str) -> None:
    """A name is for ever, since the log keeps it. Names that begin with an underscore are kept for Tenure's use."""
    if not (name.isprintable() and re.fullmatch(r"[^\s_](.*\S)?", name) and len(name) <= _NAME_LENGTH):
        raise BadName(
            f"{name!r} cannot be a name. Use 1 to {_NAME_LENGTH} printable characters, "
            "with no space at either end and no underscore first."
        )
