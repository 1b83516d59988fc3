"""Tenants and admins. Every change commits together with its record in the control chain."""

import json
import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Final, Literal

from sqlalchemy import Connection, func, insert, select, update

from tenure.engine.audit.control import Change, entries, is_logged_by_name, tenants
from tenure.engine.audit.records import actions
from tenure.engine.audit.records.identity import Identity
from tenure.engine.audit.records.lookalikes import lookalike
from tenure.engine.audit.times.clock import iso, now_ms
from tenure.gateway.tenancy import keys
from tenure.gateway.tenancy.keys import AccountError, NewKey, NoSuchAccount, Role, api_keys
from tenure.gateway.tenancy.limits import DEFAULTS, LimitBook, Setting, store_limits
from tenure.gateway.tenancy.readings import listed


class UserCaches(StrEnum):
    """How a tenant's prefix cache is divided among its end users (G6). The table stores a member's position."""

    DIVIDED = "divided"  # each end user has a cache, and the requests that name no user have one among themselves
    ISOLATED = "isolated"  # each end user has a cache, and a request that names no user is not cached
    SHARED = "shared"  # all of the tenant's requests have one cache

    @classmethod
    def stored_as(cls, code: int) -> "UserCaches":
        return list(cls)[code]

    @property
    def code(self) -> int:
        return list(UserCaches).index(self)


SWITCHES = "prefix_cache", "speculation"
ALL_MODELS: Final = "all"
DEFAULT_ACCESS: dict[str, Any] = dict.fromkeys(SWITCHES, True) | {
    "user_caches": UserCaches.DIVIDED,
    "models": ALL_MODELS,
}
_NAME_LENGTH = 100

Models = list[str] | Literal["all"]  # those that a tenant may use, by name or alias
Access = Models | bool | str | None  # a value for one of DEFAULT_ACCESS's settings. None leaves that as it is.


class BadName(AccountError):
    pass


def create_tenant(change: Change, name: str, limits: Mapping[str, Setting] | None = None, **access: Access) -> NewKey:
    add_tenant(change, name, limits, **access)
    return create_key(change, name)


def add_tenant(change: Change, name: str, limits: Mapping[str, Setting] | None = None, **access: Access) -> None:
    """Creates a tenant that has no key."""
    check_name(name)
    if _tenant_exists(change.connection, name):
        raise AccountError(f"The tenant {name!r} already exists. `tenure keys create` gives it another key.", "name")
    if taken := lookalike(name, change.connection.scalars(select(tenants.c.name)).all()):
        raise same_name(name, taken)
    if entries(change.connection, actions.TenantErased) and is_logged_by_name(change.connection, name):
        problem = f"The log has records of an erased tenant named {name!r}, so the name cannot be used again."
        raise AccountError(problem, "name")
    states = DEFAULT_ACCESS | _given(access)
    row = {"name": name, "created": now_ms(), **Identity.new(name)._asdict(), **_as_columns(states)}
    change.connection.execute(insert(tenants).values(row))
    store_limits(change.connection, name, limits or {})
    change.record(actions.TenantCreated(name, {**states, **(limits or {})}))


def update_tenant(change: Change, name: str, limits: Mapping[str, Setting] | None = None, **access: Access) -> None:
    require_open(change.connection, name)
    store_limits(change.connection, name, limits or {})
    if states := _given(access):
        change.connection.execute(update(tenants).where(tenants.c.name == name).values(_as_columns(states)))
    if limits or states:
        change.record(actions.TenantUpdated(name, {**states, **(limits or {})}))


def parse_models(given: object) -> Models:
    """Takes a list of names, or text with commas between them. `all` and `*` mean every model."""
    if (names := listed(given)) is None or not all(name.isprintable() for name in names):
        raise BadName(f"models is {given!r}. Use a list of the models' names, or `all`.", "models")
    means_all = [name.lower() in ("all", "*") for name in names]
    if any(means_all) and not all(means_all):
        raise BadName(f"models is {given!r}. Give either `all` or the models' names, and not both.", "models")
    return ALL_MODELS if any(means_all) else sorted(names)


def user_caches_of(user_caches: object, isolate_users: bool | None) -> UserCaches | None:
    """`isolate_users` is a short way to ask for isolated caches, or with false for a shared one."""
    short = None if isolate_users is None else UserCaches.ISOLATED if isolate_users else UserCaches.SHARED
    if user_caches is None:
        return short
    if (typed := str(user_caches).strip().lower()) not in list(UserCaches):
        raise BadName(f"user_caches is {user_caches!r}. Use one of {', '.join(UserCaches)}.", "user_caches")
    if short not in (None, typed):
        problem = f"isolate_users asks for {short} caches, and user_caches for {typed} ones. Give only user_caches."
        raise BadName(problem, "user_caches")
    return UserCaches(typed)


def _given(access: Mapping[str, Access]) -> dict[str, Any]:
    return {name: state for name, state in access.items() if state is not None}


def _as_columns(states: Mapping[str, Any]) -> dict[str, int | str | None]:
    columns: dict[str, int | str | None] = {switch: int(states[switch]) for switch in SWITCHES if switch in states}
    if "user_caches" in states:
        columns["user_caches"] = UserCaches(states["user_caches"]).code
    if "models" in states:
        columns["models"] = None if states["models"] == ALL_MODELS else json.dumps(states["models"])
    return columns


def set_defaults(change: Change, limits: Mapping[str, Setting]) -> None:
    if limits:
        store_limits(change.connection, DEFAULTS, limits)
        change.record(actions.DefaultsUpdated(dict(limits)))


def set_suspended(change: Change, name: str, suspended: bool) -> None:
    """Idempotent: if the tenant is already in that state, nothing is changed or recorded."""
    (require_tenant if suspended else require_open)(change.connection, name)
    differs = tenants.c.suspended.is_(None) if suspended else tenants.c.suspended.is_not(None)
    move = update(tenants).where(tenants.c.name == name, differs).values(suspended=now_ms() if suspended else None)
    if change.connection.execute(move).rowcount:
        change.record(actions.TenantSuspended(name) if suspended else actions.TenantResumed(name))


def create_key(change: Change, tenant: str, expires: int | None = None) -> NewKey:
    require_open(change.connection, tenant)
    return keys.mint(change, expires, tenant=tenant)


def create_admin(change: Change, name: str, role: Role, expires: int | None = None) -> NewKey:
    check_name(name)
    return keys.mint(change, expires, admin=name, role=role.value)


def require_tenant(connection: Connection, name: str) -> None:
    if not _tenant_exists(connection, name):
        raise NoSuchAccount(f"There is no tenant {name!r}. `tenure tenants list` shows them.")


def require_open(connection: Connection, name: str) -> None:
    require_tenant(connection, name)
    if connection.scalar(select(tenants.c.closed).where(tenants.c.name == name)):
        raise AccountError(f"The tenant {name!r} is closed, and cannot be served again. Create a new tenant instead.")


def list_tenants(
    connection: Connection, name: str | None = None, *, after: str | None = None, limit: int | None = None
) -> list[dict[str, Any]]:
    """Sorted by name. The limits shown are the effective ones, and `own_limits` names those set on the tenant."""
    active = select(func.count()).where(api_keys.c.tenant == tenants.c.name, keys.usable(now_ms()))
    query = select(tenants, active.scalar_subquery().label("active_keys"))
    if name is not None:
        require_tenant(connection, name)
        query = query.where(tenants.c.name == name)
    if after is not None:
        query = query.where(tenants.c.name > after)
    query = query.order_by(tenants.c.name).limit(limit)
    book = LimitBook(connection, query.with_only_columns(tenants.c.name))
    return [
        {
            "tenant": row.name,
            "created_at": iso(row.created),
            "suspended_at": row.suspended and iso(row.suspended),
            "closed_at": row.closed and iso(row.closed),
            "active_keys": row.active_keys,
            **{switch: bool(getattr(row, switch)) for switch in SWITCHES},
            "user_caches": UserCaches.stored_as(row.user_caches).value,
            "isolate_users": row.user_caches == UserCaches.ISOLATED.code,
            "models": ALL_MODELS if row.models is None else json.loads(row.models),
            **book.of(row.name)._asdict(),
            "own_limits": book.own(row.name),
        }
        for row in connection.execute(query)
    ]


def list_keys(connection: Connection, *, admin: bool, tenant: str | None = None) -> list[dict[str, Any]]:
    if tenant is not None:
        require_tenant(connection, tenant)
    return keys.described(connection, keys.is_admin(admin) if tenant is None else api_keys.c.tenant == tenant)


def _tenant_exists(connection: Connection, name: str) -> bool:
    return name.isprintable() and connection.scalar(select(tenants.c.name).where(tenants.c.name == name)) is not None


def same_name(name: str, taken: str) -> AccountError:
    return AccountError(
        f"{name!r} counts as the same name as {taken!r}, since they differ only in case or in look-alike letters. "
        "A notice for the one could be taken for the other's, so choose another name.",
        "name",
    )


def check_name(name: str) -> None:
    """A name cannot be changed. A leading underscore is reserved for Tenure's own tenants."""
    well_formed = name.isprintable() and re.fullmatch(r"[^\s_](.*\S)?", name) and len(name) <= _NAME_LENGTH
    if not well_formed or name in (".", ".."):  # these two cannot be a segment of a URL's path
        raise BadName(
            f"{name!r} cannot be a name. Use 1 to {_NAME_LENGTH} printable characters, "
            "with no space at either end and no underscore first.",
            "name",
        )
