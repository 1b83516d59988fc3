"""Makes the tenants match a file that declares them."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from sqlalchemy import Connection

from tenure.engine.audit.control import Change
from tenure.engine.audit.records.lookalikes import lookalike
from tenure.gateway.tenancy import accounts
from tenure.gateway.tenancy.accounts import DEFAULT_ACCESS
from tenure.gateway.tenancy.keys import AccountError
from tenure.gateway.tenancy.limits import DEFAULTS, BadLimit, LimitBook, TenantLimits, parse_setting

Values = dict[str, Any]

_DEFAULT_LIMITS: Values = dict.fromkeys(TenantLimits._fields, "default")
_SUSPENDED = "suspended"


class BadTenantsFile(Exception):
    pass


class Declared(NamedTuple):
    tenants: dict[str, Values]
    defaults: Values | None  # None leaves the default limits as they are


class Difference(NamedTuple):
    tenant: str | None  # None for the default limits
    action: str  # `create` or `update`
    settings: dict[str, Values]  # for each setting that differs, its value `from` and `to`

    @property
    def wanted(self) -> Values:
        return {name: values["to"] for name, values in self.settings.items()}


def parse_declared(document: Mapping[str, Any]) -> Declared:
    """Whatever a tenant's table leaves out gets its default. Only `suspended` is left alone, as after an incident."""
    _require_known(document, ("tenants", "defaults"), "The file")
    listed = document.get("tenants", {})
    if not isinstance(listed, dict):
        raise BadTenantsFile("`tenants` should have a table for each tenant, as in [tenants.acme].")
    tenants = {}
    for name, table in listed.items():
        with _at(place := _place(name)):
            accounts.check_name(name)
            values = _values(table, place, (*DEFAULT_ACCESS, "isolate_users", _SUSPENDED))
            if user_caches := accounts.user_caches_of(values.get("user_caches"), values.pop("isolate_users", None)):
                values["user_caches"] = user_caches
        tenants[name] = _DEFAULT_LIMITS | DEFAULT_ACCESS | values
    defaults = _DEFAULT_LIMITS | _values(document["defaults"], "[defaults]", ()) if "defaults" in document else None
    return Declared(tenants, defaults)


def differences(connection: Connection, declared: Declared) -> list[Difference]:
    book, found = LimitBook(connection), []
    if declared.defaults and (changed := _changed(_DEFAULT_LIMITS | book.as_set(DEFAULTS), declared.defaults)):
        found.append(Difference(None, "update", changed))
    existing = {tenant["tenant"]: tenant for tenant in accounts.list_tenants(connection)}
    for name, wanted in declared.tenants.items():
        now = _DEFAULT_LIMITS | DEFAULT_ACCESS | {_SUSPENDED: False}
        if tenant := existing.get(name):
            with _at(_place(name)):
                accounts.require_open(connection, name)
            now |= book.as_set(name) | {setting: tenant[setting] for setting in DEFAULT_ACCESS}
            now[_SUSPENDED] = bool(tenant["suspended_at"])
        elif taken := lookalike(name, (other for other in (*existing, *declared.tenants) if other != name)):
            raise BadTenantsFile(f"In {_place(name)}: {accounts.same_name(name, taken)}")
        if (changed := _changed(now, wanted)) or not tenant:
            found.append(Difference(name, "update" if tenant else "create", changed))
    return found


def apply(change: Change, difference: Difference) -> None:
    name, wanted = difference.tenant, difference.wanted
    limits = {limit: value for limit, value in wanted.items() if limit in _DEFAULT_LIMITS}
    if name is None:
        accounts.set_defaults(change, limits)
        return
    access = {setting: wanted.get(setting) for setting in DEFAULT_ACCESS}
    store = accounts.add_tenant if difference.action == "create" else accounts.update_tenant
    with _at(_place(name)):
        store(change, name, limits, **access)
    if _SUSPENDED in wanted:
        accounts.set_suspended(change, name, wanted[_SUSPENDED])


def _changed(now: Values, wanted: Values) -> dict[str, Values]:
    return {name: {"from": now[name], "to": value} for name, value in wanted.items() if value != now[name]}


def _values(table: object, place: str, besides_limits: tuple[str, ...]) -> Values:
    if not isinstance(table, dict):
        raise BadTenantsFile(f"{place} should be a table of settings.")
    values = {key.lower().replace("-", "_"): value for key, value in table.items()}
    if len(values) < len(table):
        raise BadTenantsFile(f"{place} has one setting twice, in two spellings.")
    _require_known(values, (*_DEFAULT_LIMITS, *besides_limits), place)
    for name, value in values.items():
        with _at(place):
            if name in _DEFAULT_LIMITS:
                values[name] = parse_setting(name, value)
            elif name == "models":
                values[name] = accounts.parse_models(value)
            elif name != "user_caches" and not isinstance(value, bool):
                raise AccountError(f"{name} is {value!r}. Use true or false, without quotes.")
    return values


def _require_known(table: Mapping[str, Any], known: tuple[str, ...], place: str) -> None:
    for name in sorted(table.keys() - set(known)):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"It may have: {', '.join(known)}."
        if isinstance(table[name], dict) and place.startswith("[tenants."):
            hint = 'Put a name that has a dot in quotes, as in [tenants."acme.com"].'
        raise BadTenantsFile(f"{place} has {name!r}, which is not a setting. {hint}")


def _place(tenant: str) -> str:
    is_bare = re.fullmatch(r"[A-Za-z0-9_-]+", tenant)
    return f"[tenants.{tenant if is_bare else json.dumps(tenant, ensure_ascii=False)}]"


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except (AccountError, BadLimit) as error:
        raise BadTenantsFile(f"In {place}: {error}") from error
