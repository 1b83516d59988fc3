"""tenure tenants, tenure keys and tenure admins."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer
from sqlalchemy import Connection

from tenure.gateway import accounts
from tenure.ops.commands.common import AsJson, changing, print_json, print_records, with_settings
from tenure.ops.data_dir import DataDir
from tenure.ops.settings import Settings

tenants = typer.Typer(help="The customers whose data is kept apart.", no_args_is_help=True)
keys = typer.Typer(help="Tenants' API keys.", no_args_is_help=True)
admins = typer.Typer(help="Keys for the admin port.", no_args_is_help=True)

_PREFIX_CACHE = typer.Option(help="Whether its prompts' KV may be kept for a while, for its own later requests.")


@tenants.command("create")
@with_settings()
def create_tenant(
    settings: Settings, name: str, prefix_cache: Annotated[bool, _PREFIX_CACHE] = True, as_json: AsJson = False
) -> None:
    """Create a tenant and its first key."""
    with changing(settings, create=True) as change:
        key = accounts.create_tenant(change, name, prefix_cache=prefix_cache)
    _show_key(key, as_json, tenant=name)


@tenants.command("update")
@with_settings()
def update_tenant(
    settings: Settings, name: str, prefix_cache: Annotated[bool, _PREFIX_CACHE], as_json: AsJson = False
) -> None:
    """Change a tenant's settings."""
    with changing(settings, create=False) as change:
        accounts.update_tenant(change, name, prefix_cache=prefix_cache)
    if as_json:
        print_json({"tenant": name, "prefix_cache": prefix_cache})
    else:
        print(f"Updated {name}.")


@tenants.command("list")
@with_settings()
def list_tenants(settings: Settings, as_json: AsJson = False) -> None:
    """List the tenants."""
    _show_list(settings, "tenants", accounts.list_tenants, as_json)


@keys.command("create")
@with_settings()
def create_key(settings: Settings, tenant: str, as_json: AsJson = False) -> None:
    """Give a tenant another key."""
    with changing(settings, create=True) as change:
        key = accounts.create_key(change, tenant)
    _show_key(key, as_json, tenant=tenant)


@keys.command("list")
@with_settings()
def list_keys(
    settings: Settings, tenant: Annotated[str | None, typer.Argument()] = None, as_json: AsJson = False
) -> None:
    """List the keys of one tenant, or of all."""
    _show_list(settings, "keys", partial(accounts.list_keys, admin=False, tenant=tenant), as_json)


@keys.command("revoke")
@with_settings()
def revoke_key(settings: Settings, key_id: str, as_json: AsJson = False) -> None:
    """Revoke a tenant's key. A running server refuses it within a second."""
    _revoke(settings, key_id, as_json, admin=False)


@admins.command("create")
@with_settings()
def create_admin(
    settings: Settings,
    name: str,
    role: Annotated[
        accounts.Role, typer.Option(help="A monitor reads status, an auditor also the log, an operator does all.")
    ],
    as_json: AsJson = False,
) -> None:
    """Create an admin key."""
    with changing(settings, create=True) as change:
        key = accounts.create_admin(change, name, role)
    _show_key(key, as_json, name=name, role=role.value)


@admins.command("list")
@with_settings()
def list_admins(settings: Settings, as_json: AsJson = False) -> None:
    """List the admin keys."""
    _show_list(settings, "admins", partial(accounts.list_keys, admin=True), as_json)


@admins.command("revoke")
@with_settings()
def revoke_admin(settings: Settings, key_id: str, as_json: AsJson = False) -> None:
    """Revoke an admin key."""
    _revoke(settings, key_id, as_json, admin=True)


def _show_key(key: accounts.NewKey, as_json: bool, **owner: str) -> None:
    fields = owner | key._asdict()
    if as_json:
        print_json(fields)
        return
    for name, value in fields.items():
        print(f"{name:<8} {value}")
    print("\nKeep the key now. Only its digest is stored, so it cannot be shown again.")


def _show_list(
    settings: Settings, noun: str, query: Callable[[Connection], list[dict[str, Any]]], as_json: bool
) -> None:
    with DataDir(settings).database(create=False) as database, database.read() as connection:
        records = query(connection)
    if as_json:
        print_json({noun: records})
    else:
        print_records(records, f"There are no {noun}. `tenure {noun} create` makes one.")


def _revoke(settings: Settings, key_id: str, as_json: bool, *, admin: bool) -> None:
    with changing(settings, create=False) as change:
        accounts.revoke_key(change, key_id, admin=admin)
    if as_json:
        print_json({"key_id": key_id, "revoked": True})
    else:
        print(f"Revoked {key_id}.")
